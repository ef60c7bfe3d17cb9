"""A made-up table with several groups and classes, and flags of `init` for it."""

import random

import pandas as pd

CROSSED = ("--sensitive", "race", "--sensitive", "sex")
HIRED = ("--label", "hired", "--favorable", "yes", "--features", "age,race,sex")
GRADED = ("--label", "grade", "--classes", "low,medium,high", "--favorable", "high")


def people(count=400):
    draw = random.Random(0)
    return pd.DataFrame(
        {
            "age": draw.randint(18, 70),
            "race": draw.choices(["White", "Black", "=Asian"], [10, 4, 1])[0],
            "sex": draw.choices(["Male", "Female"], [3, 2])[0],
            "region": draw.choice(["north", "North", "south", "NA"]),
            "hired": draw.choice(["yes", "no"]),
            "grade": draw.choice(["low", "medium", "high"]),
        }
        for _ in range(count)
    )
