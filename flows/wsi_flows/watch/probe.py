"""Whether a file that lies still is whole. In a process of its own, since a half-written file can crash a decoder."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wsi_engine.errors import NotASlideError, SlideError, TransientError
from wsi_engine.slide.opening import open_slide
from wsi_engine.slide.scale import MAX_UPSAMPLING

_TIMEOUT_S = 60


@dataclass(frozen=True)
class Finding:
    kind: Literal["whole", "unfinished", "no slide"]
    reason: str = ""


def probe(paths: Sequence[Path], model_mpp: float) -> dict[Path, Finding]:
    """If a file ends or stalls the process, it counts as unfinished, and those after it have no finding yet."""
    if not paths:
        return {}
    orders = json.dumps([list(map(str, paths)), model_mpp]).encode()
    try:
        command = [sys.executable, "-P", "-m", __name__]
        report = subprocess.run(command, input=orders, capture_output=True, timeout=_TIMEOUT_S).stdout
    except subprocess.TimeoutExpired as expired:
        report = expired.stdout or b""
    findings = [Finding(*json.loads(line)) for line in report.split(b"\n")[:-1]]
    if len(findings) < len(paths):
        findings.append(Finding("unfinished", f"{paths[len(findings)]}: crashed or stalled its reader."))
    return dict(zip(paths, findings, strict=False))


def _examine(path: Path, model_mpp: float) -> Finding:
    try:
        with closing(open_slide(path)) as reader:
            info = reader.info
    except NotASlideError as error:
        return Finding("no slide", str(error))
    except (SlideError, TransientError) as error:
        return Finding("unfinished", str(error))
    if info.damage:
        return Finding("unfinished", f"{path}: {'; '.join(info.damage)}.")
    # Nothing in a DICOM series says how many files it has, and its coarse levels open by themselves.
    if info.format == "dicom" and info.stated_mpp and max(info.stated_mpp) > model_mpp * MAX_UPSAMPLING:
        return Finding("unfinished", f"{path}: the series has no level that is fine enough yet.")
    return Finding("whole")


def _answer() -> None:
    paths, model_mpp = json.load(sys.stdin)
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # what libraries print must not mix with the findings
        for path in paths:
            finding = _examine(Path(path), model_mpp)
            print(json.dumps([finding.kind, finding.reason]), file=channel, flush=True)


if __name__ == "__main__":
    _answer()
