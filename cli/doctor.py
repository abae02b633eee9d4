"""`modekit doctor`."""

from modekit.cli.show import Json, print_json, table

_TORCH_FIX = (
    "Training and export need torch, and a torchvision that matches it: "
    "pip install --upgrade torch torchvision timm"
)
_RUNTIME_FIX = "Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


def doctor(json: Json = False) -> None:
    """Say what torch and ONNX Runtime can use on this machine."""
    from modekit.core.findings import Finding

    findings = []
    # A broken install fails in any number of ways, and naming them is this command's job.
    try:
        from modekit.train.hardware.devices import torch_findings

        findings += torch_findings()
    except Exception as error:
        findings.append(Finding("training", False, f"{error}. {_TORCH_FIX}"))
    try:
        from modekit.infer.doctor import runtime_findings

        findings += runtime_findings()
    except Exception as error:
        findings.append(Finding("ONNX Runtime", False, f"{error}. {_RUNTIME_FIX}"))
    if json:
        return print_json({"findings": findings})
    rows = [
        [finding.name, "yes" if finding.works else "no", finding.detail] for finding in findings
    ]
    table(["what", "works", "detail"], rows, left=3)
