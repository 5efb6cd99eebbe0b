"""The API in programs that use threads and multiprocessing."""

import sys

import pytest

THREADS = """
    import asyncio, sshlaunch, threading, time

    def slowly(make=asyncio.new_event_loop):  # holds open the moment in which threads can race
        time.sleep(0.2)
        return make()

    asyncio.new_event_loop = slowly
    spec = sshlaunch.make_spec(local=1, shell="sleep 0.2")
    together, codes = threading.Barrier(5), []

    def launch():
        together.wait()
        codes.append(sshlaunch.launch_blocking(spec).wait().exit_code)

    threads = [threading.Thread(target=launch, daemon=True) for _ in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    print(codes)
"""

WORKERS = """
    import multiprocessing, sshlaunch, sys

    def run(text):
        return sshlaunch.launch_blocking(sshlaunch.make_spec(local=1, shell=text)).wait().exit_code

    def leave_running():
        sshlaunch.launch_blocking(sshlaunch.make_spec(local=1, shell="sleep 600", name="left"))

    def stop(job):
        print(job.stop().exit_code)

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        job = sshlaunch.launch_blocking(sshlaunch.make_spec(local=1, shell="sleep 600"))
        with context.Pool(2) as pool:  # its workers hold copies of the job's descriptors
            print(pool.map(run, ["exit 3", "exit 4"]), flush=True)
            for work, arguments in ((stop, [job]), (leave_running, [])):
                worker = context.Process(target=work, args=arguments)
                worker.start()
                worker.join()
            print(job.wait().exit_code, sshlaunch.find_blocking("left").wait().exit_code)
"""


def test_five_threads_make_the_first_calls_at_once(local):
    done = local.call(local.write("threads.py", THREADS), program=[sys.executable])
    assert (done.stdout, done.stderr) == ("[0, 0, 0, 0, 0]\n", "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_launch_their_own_jobs_and_use_their_parents(local, method):
    program = [sys.executable, "-W", "ignore::DeprecationWarning"]  # of a fork beside threads
    done = local.call(local.write("workers.py", WORKERS), method, program=program)
    assert (done.stdout.splitlines(), done.stderr) == (["[3, 4]", "143", "143 143"], "")
    local.until_nothing_left()
