"""The commands that give a model to others."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from typer import Argument, Option

from unmask.cli import options as opt
from unmask.cli.terminal import emit, note
from unmask.errors import UnmaskError, from_extra
from unmask.server.hosts import is_loopback


def serve(
    model: opt.ModelName = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[str | None, Option(envvar="UNMASK_API_KEY", help="The key that clients must send.")] = None,
    classifier: Annotated[str | None, Option(help="A Hugging Face text classifier that requests may steer by.")] = None,
    queue: Annotated[int, Option(min=1, help="How many requests may wait.")] = 256,
    int8: opt.Int8 = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Serve a model to OpenAI clients, and in a playground."""
    if not (api_key or is_loopback(host)):
        raise UnmaskError(f"Other machines can reach '{host}', so it needs a key. Set UNMASK_API_KEY or --api-key.")
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise UnmaskError("The API key must be printable ASCII, with no space at either end.")
    for library in ("uvicorn", "fastapi", "prometheus_client"):
        from_extra(library, "serve", "The server")
    from unmask.server.listening import address_of, listen, server_for

    with listen(host, port) as listener:
        from unmask.model import DEFAULT_MODEL
        from unmask.server.app import create_app

        def load() -> object:
            loaded = opt.load(model, device, trust, int8)
            return create_app(loaded, model or DEFAULT_MODEL, api_key=api_key, classifier=classifier, queue=queue)

        # Each thread that uses PyTorch keeps OpenMP workers while it lives, and with more of those than there are
        # cores, they sleep between operations. That would halve the speed of a small model.
        with ThreadPoolExecutor(1) as loader:
            app = loader.submit(load).result()
        note(f"The playground is at {address_of(listener)}, and the API at {address_of(listener)}/v1. Ctrl-C stops.")
        server_for(app).run([listener])


def push(
    folder: Annotated[str, Argument(help="A model directory that train wrote.")],
    repository: Annotated[str, Argument(help="Where it goes on the Hugging Face hub, as USER/NAME.")],
    public: Annotated[
        bool, Option("--public", help="Create a public repository, or upload to an existing public one.")
    ] = False,
) -> None:
    """Upload a model and its card to the Hugging Face hub."""
    from unmask.serialization.hub import push_model

    emit(push_model(folder, repository, private=not public))
