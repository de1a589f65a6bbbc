"""Whether a file that lies still is whole. In a process of its own, since a half-written file can crash a decoder."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from wsi_engine.errors import NotASlideError, SlideError, TransientError, UnsupportedError
from wsi_engine.execution.child import Child, DiedError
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
    findings: list[Finding] = []
    with Child() as child:
        try:
            findings.extend(child.call(partial(_examine_each, paths, model_mpp), _TIMEOUT_S))
        except DiedError:
            if len(findings) < len(paths):
                findings.append(Finding("unfinished", f"{paths[len(findings)]}: crashed or stalled its reader."))
    return dict(zip(paths, findings, strict=False))


def _examine(path: Path, model_mpp: float) -> Finding:
    try:
        with closing(open_slide(path, scene=0)) as reader:
            info = reader.info
    except NotASlideError as error:
        return Finding("no slide", str(error))
    except UnsupportedError:
        return Finding("whole")  # waiting would change nothing, and its run says what to do
    except (SlideError, TransientError) as error:
        return Finding("unfinished", str(error))
    if info.damage:
        return Finding("unfinished", f"{path}: {'; '.join(info.damage)}.")
    # Nothing in a DICOM series says how many files it has, and its coarse levels open by themselves.
    if info.format == "dicom" and info.stated_mpp and max(info.stated_mpp) > model_mpp * MAX_UPSAMPLING:
        return Finding("unfinished", f"{path}: the series has no level that is fine enough yet.")
    return Finding("whole")


def _examine_each(paths: Sequence[Path], model_mpp: float) -> Iterator[Finding]:
    return (_examine(path, model_mpp) for path in paths)
