"""Train on scikit-learn's bundled digits, then score, save and reload the model."""

import tempfile

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fitvision import Classifier, load

digits = load_digits()
X_train, X_test, y_train, y_test = train_test_split(
    digits.images, digits.target, stratify=digits.target, random_state=0
)

clf = Classifier(epochs=8, random_state=0).fit(X_train, y_train)
print(f"Held-out accuracy: {clf.score(X_test, y_test):.3f}")

with tempfile.TemporaryDirectory() as folder:
    clf.save(folder)
    reloaded = load(folder)
print(f"After saving and loading: {reloaded.score(X_test, y_test):.3f}")
