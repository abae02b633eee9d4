"""`modekit doctor`."""

from importlib.util import find_spec

from typer import Exit

from modekit.cli.show import Json, print_json, table

_TORCH_FIX = (
    "Training and export need torch, and a torchvision that matches it: "
    "pip install --upgrade torch torchvision timm"
)
_RUNTIME_FIX = "Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


def doctor(json: Json = False) -> None:
    """Say what torch and ONNX Runtime can use on this machine.

    It exits with 1 if something fails although its hardware and its packages are there.
    """
    from modekit.core.findings import Finding

    findings = []
    # A broken install fails in any number of ways, and naming them is this command's job.
    try:
        from modekit.train.hardware.devices import torch_findings

        findings += torch_findings()
    except Exception as error:
        absent = find_spec("torch") is None  # as in an install for inference
        findings.append(Finding("training", False, f"{error}. {_TORCH_FIX}", broken=not absent))
    try:
        from modekit.infer.doctor import runtime_findings

        findings += runtime_findings()
    except Exception as error:
        findings.append(Finding("ONNX Runtime", False, f"{error}. {_RUNTIME_FIX}", broken=True))
    if json:
        print_json({"findings": findings})
    else:
        rows = [
            [each.name, "yes" if each.works else "broken" if each.broken else "no", each.detail]
            for each in findings
        ]
        table(["what", "works", "detail"], rows, left=3)
    if any(each.broken for each in findings):
        raise Exit(1)
