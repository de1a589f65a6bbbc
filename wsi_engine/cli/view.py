"""`wsi-engine view`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def view(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's output folder.")],
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="Default: any free one.", show_default=False)
    ] = 0,
) -> None:
    """Review results in a browser, with the slides at full detail, and confirm or correct what was found."""
    import asyncio
    import threading
    import webbrowser
    from contextlib import suppress

    from wsi_engine.viewer.server import serve

    def started(address: str, once: str) -> None:
        print(address, flush=True)
        print("Whoever has this address on this computer can see the slides. Ctrl-C stops the server.", file=sys.stderr)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[once], daemon=True).start()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve(folder, port, started))
