"""`tensorsift demo`, which runs the tasks of `demo_tasks` and checks their results."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np

import tensorsift as ts
from tensorsift_server.cli.connection import with_client
from tensorsift_server.cli.demo_tasks import TASKS, Outcome


@click.command()
@with_client(default=None)
def demo(client: ts.Client | None) -> None:
    """Run each op on a small task, and check it against NumPy. Without --server it starts one."""
    with contextlib.ExitStack() as stack:
        if client is None:
            click.echo("Starting a server. Its first run compiles kernels, which takes under a minute.")
            client = stack.enter_context(ts.local())
        # Run all the tasks at once, so that their kernels compile in parallel.
        threads = ThreadPoolExecutor(len(TASKS))
        stack.callback(threads.shutdown, wait=False)
        running = [
            threads.submit(task, client, np.random.default_rng(seed)) for seed, task in enumerate(TASKS)
        ]
        wrong = 0
        for number, (task, future) in enumerate(zip(TASKS, running, strict=True), 1):
            click.echo(f"\n[{number}/{len(TASKS)}] {task.__doc__}")
            outcome = future.result()
            is_right = _is_right(outcome)
            verdict = click.style("ok", fg="green") if is_right else click.style("WRONG", fg="red")
            click.echo(f"      {verdict}: {outcome.summary}")
            wrong += not is_right
    if wrong:
        raise click.ClickException(f"{wrong} of {len(TASKS)} results differ from NumPy's")
    click.echo(f"\nAll {len(TASKS)} results equal NumPy's.")


def _is_right(outcome: Outcome) -> bool:
    got, expected, _ = outcome
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    return all(np.array_equal(*pair) for pair in pairs)
