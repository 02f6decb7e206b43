# BCCD, in the Pascal VOC layout. A data YAML or a COCO file works too: data=PATH.
task: detect
data: bccd
output_dir: runs/detect/bccd
