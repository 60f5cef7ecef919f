"""`tensorsift compile`, which fills the kernel cache ahead of time."""

import contextlib
import importlib.util
from collections.abc import Sequence
from concurrent import futures

import click

from tensorsift_kernels.compiler.pool import COMPILE_POOL, CompileError
from tensorsift_kernels.compiler.specialisation import Specialisation, cache_folder
from tensorsift_kernels.cuda.discovery import CudaUnavailable, open_gpus
from tensorsift_server.cli.options import option
from tensorsift_server.cli.progress import bar


@click.command("compile")
@option(
    "--device",
    "devices",
    multiple=True,
    metavar="cpu|cuda",
    help="Repeatable; cuda needs no card. The default is the CPU, and CUDA if a GPU is usable.",
)
def compile_kernels(devices: tuple[str, ...]) -> None:
    """Fill the kernel cache, so that a server is ready at once."""
    kinds = {device.partition(":")[0] for device in devices} or {"cpu"}
    if not devices:
        with contextlib.suppress(CudaUnavailable):
            open_gpus()
            kinds.add("cuda")
    specialisations = [kernel for kind in sorted(kinds) for kernel in _specialisations(kind)]
    jobs = COMPILE_POOL.submit(specialisations)
    with bar("compiling", total=len(jobs), unit=" kernels") as progress:
        for job in futures.as_completed(jobs):
            try:
                job.result()
            except CompileError as error:
                raise click.ClickException(str(error)) from None
            progress.update()
    click.echo(f"{len(specialisations)} kernels are in {cache_folder()}; {len(jobs)} were compiled now")


def _specialisations(kind: str) -> Sequence[Specialisation]:
    if kind == "cpu":
        from tensorsift_kernels.cpu.backend import CpuBackend

        return CpuBackend().specialisations()
    if kind != "cuda":
        raise click.UsageError(f"{kind!r} is not a device; use cpu or cuda")
    if importlib.util.find_spec("numba_cuda") is None:
        raise click.ClickException("the CUDA compiler is missing; install tensorsift with its [cuda] extra")
    from tensorsift_kernels.cuda.backend import CudaBackend

    return CudaBackend.specialisations()
