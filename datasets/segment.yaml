# Facades: the folders train and valid, each with a COCO file. Give yours with data=PATH.
task: segment
data: facades
output_dir: runs/segment/facades
