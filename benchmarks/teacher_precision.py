"""How far `distill.teacher_precision: fp8` moves a real teacher's distribution, and a student's first step.

uv run benchmarks/teacher_precision.py TEACHER STUDENT TEXT [overrides]
"""

import argparse
import tempfile
from pathlib import Path

from runs import WORKLOADS, train


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("teacher", help="a Hugging Face folder or id")
    parser.add_argument("student", help="the same")
    parser.add_argument("text", type=Path, help="a file of documents")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the workload")
    arguments = parser.parse_args()
    print("| Student | Teacher | KL | Gradient norm |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        common = [
            f"distill.teacher={arguments.teacher}",
            f"data.files={arguments.text}",
            f"data.cache={scratch}",
        ]
        # With the teacher as its own student, the loss is the distance between its two precisions.
        for number, student in enumerate((arguments.teacher, arguments.student)):
            for precision, label in (("null", "unrounded"), ("fp8", "FP8")):
                settings = [
                    f"model.from={student}",
                    f"distill.teacher_precision={precision}",
                    *arguments.overrides,
                ]
                output = Path(scratch, f"{number}-{label}")
                step = train(WORKLOADS / "teacher_precision.yaml", output, *common, *settings)["step"][0]
                print(f"| {student} | {label} | {step['kl']:.4f} | {step['grad_norm']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
