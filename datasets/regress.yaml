# A CSV file with a column of picture paths and a column of numbers. Give yours with data=PATH,
# or write this one with make_measurements.py.
task: regress
data: measurements/sizes.csv
validation_fraction: 0.2
output_dir: runs/regress/measurements
