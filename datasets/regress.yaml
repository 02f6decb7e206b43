# A CSV file with a column of picture paths and a column of numbers. Give yours with data=PATH.
task: regress
data: measurements.csv
validation_fraction: 0.2
output_dir: runs/regress/measurements
