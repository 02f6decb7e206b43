# Glue tubes, in the YOLO layout. Give yours with data=PATH.
task: pose
data: glue-tubes/data.yaml
sigmas: 0.1
output_dir: runs/pose/glue-tubes
