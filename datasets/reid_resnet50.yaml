# The published recipe for partial re-identification. It needs a GPU to finish in hours.
# Add the partial sets with: test_data=[PartialREID,OccludedREID,PartialiLIDS]
_BASE_: reid.yaml
output_dir: runs/reid/resnet50

model: resnet50.a1_in1k
last_stride: 1
ibn: true
pooling: avg
local_pooling: max
dsr_head: true
freeze: false
image_size: [384, 128]

label_smoothing: 0.12
margin: 0.3
mining: weighted
augment: [flip]
partial_crops: 0
whiten: false
tta: false
keep_ratio: false
metric: dsr
save_local_features: false  # gigabytes; so `fitvision predict` needs --set metric=cosine

batch_size: 256
images_per_identity: 4
epochs: 60
optimizer: adam
lr: 7e-4
weight_decay: 5e-4
schedule: {name: cosine, start: 0.1}
warm_up_steps: 500
hold_epochs: 20
