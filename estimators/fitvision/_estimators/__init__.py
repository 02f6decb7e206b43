"""The estimators, and the steps of their fit, predict, save and export."""
