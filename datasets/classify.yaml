# TrashNet: a folder of train/<class> and val/<class>. Give yours with data=PATH.
task: classify
data: trashnet
output_dir: runs/classify/trashnet
