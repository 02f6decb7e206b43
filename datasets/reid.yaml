# Market-1501, with the defaults that suit a CPU. A folder of identities works too: data=PATH.
task: reid
data: Market1501
output_dir: runs/reid/market
