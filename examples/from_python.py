"""The Python interface in a few lines: python examples/from_python.py [MODEL]"""

import sys

import pandas as pd

import minimal_ccd

model = minimal_ccd.load_model(
    sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
)

options = minimal_ccd.Options(rows=16, balanced=True, threshold="base-rate", calibration_rows=16)
result = minimal_ccd.run("adult", model, options)
print(result.metrics.pivot(index="method", columns="metric", values="value"))

print(minimal_ccd.explain("adult", 0, model))

people = pd.DataFrame(
    [
        (45, "Masters", "Married-civ-spouse", "Exec-managerial", "Female", 0, 50),
        (23, "HS-grad", "Never-married", "Other-service", "Male", 0, 20),
    ],
    columns=[
        "age",
        "education",
        "marital-status",
        "occupation",
        "sex",
        "capital-gain",
        "hours-per-week",
    ],
)
classifier = minimal_ccd.FairCCDClassifier("adult", model, threshold="rate=0.5").fit(people)
print(classifier.predict(people))
