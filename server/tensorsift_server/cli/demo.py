"""`tensorsift demo`, which runs the tasks of `demo_tasks` and checks their results."""

import contextlib
import signal
import threading
import webbrowser
from concurrent.futures import Future, ThreadPoolExecutor

import click
import numpy as np

import tensorsift as ts
from tensorsift_server.cli.connection import with_client
from tensorsift_server.cli.demo_tasks import TABLE, TASKS, Outcome, catalogue


@click.command()
@click.option("--console", is_flag=True, help="Then open the console on the demo's data, until Ctrl-C.")
@with_client(default=None)
def demo(client: ts.Client | None, console: bool) -> None:
    """Run each op on a small task, and check it against NumPy. Without --server it starts one."""
    with contextlib.ExitStack() as stack:
        is_private = client is None
        if client is None:
            click.echo("Starting a server. Its first run compiles kernels, which takes under a minute.")
            client = stack.enter_context(ts.local(*["--http-listen", "127.0.0.1:0"] * console))
        url = _console_url(client) if console else ""
        # Run all the tasks at once, so that their kernels compile in parallel.
        threads = ThreadPoolExecutor(len(TASKS))
        stack.callback(threads.shutdown, wait=False)
        running = [
            threads.submit(task, client, np.random.default_rng(seed)) for seed, task in enumerate(TASKS)
        ]
        if not is_private:
            stack.callback(_drop_table, client, running[TASKS.index(catalogue)])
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
        if console:
            if is_private:  # Nothing outlives its server, so the tensors need not expire.
                client.run(store={own.name: own for own in client.list() if own.expires}, ttl=0)
            _show_console(url)


def _console_url(client: ts.Client) -> str:
    if not (port := client.info().http_port):
        raise click.ClickException(
            f"the server at {client.address} has no console; start it with --http-listen"
        )
    host = "localhost" if client.address.startswith("local:") else client.address.rpartition(":")[0]
    return f"{'https' if client._tls else 'http'}://{host}:{port}/#/table?name={TABLE}"


def _show_console(url: str) -> None:
    """Open it in a browser, if there is one, and wait for Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        click.echo(f"\nThe console is at {url}\nPress Ctrl-C to stop.")
        webbrowser.open(url)
        threading.Event().wait()


def _drop_table(client: ts.Client, task: Future[Outcome]) -> None:
    """Wait for the task that creates the table, and drop that if it did."""
    if not isinstance(task.exception(), ts.Unavailable) and TABLE in client.list_tables(TABLE):
        client.drop_table(TABLE)


def _is_right(outcome: Outcome) -> bool:
    got, expected, _ = outcome
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    return all(np.array_equal(*pair) for pair in pairs)
