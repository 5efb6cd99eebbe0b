"""Decides what happens to a job. `decide` updates the state and returns actions, with no I/O.

Any number of coordinators may run this on one job, and any of them may sleep, crash or lose
messages. So it acts on how things stand, not on what has just happened, and repeats an order until
a node's report shows its effect. The nodes settle disputes, by the rules in `wire.job`.

    running      an attempt runs. At the first failure or stop, all nodes are told to stop
    between      no attempt is running: launch the next, wait, or conclude
    searching    another coordinator has started an attempt, and we look for its plan
    concluding   the nodes are given our verdict, and we take the one that they kept

Three things keep coordinators from contradicting each other:

- A restart needs every node that no spare replaces, and each refuses it if the job has a mark of
  a stop, of an end, or of a newer coordinator. A launch first leaves its own epoch as a mark.
- A verdict that rules out a restart holds only once every node has its mark and has shown that no
  later attempt started there. The nodes that have not are reported as not reached.
- Each node keeps the first verdict that it is given, and the lowest node's counts. Where verdicts
  could differ, a node that has not confirmed one is reported as not reached.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from sshlaunch.coordinator.lifecycle import vacancies
from sshlaunch.coordinator.lifecycle.model import (
    Action,
    Announce,
    Attempt,
    CancelLaunch,
    Event,
    Finish,
    Found,
    GiveUp,
    Launch,
    LaunchFailed,
    LaunchPrepared,
    LaunchWaits,
    MarksSeen,
    NodeView,
    Observed,
    Phase,
    Role,
    Say,
    Search,
    Send,
    ShowStacks,
    Start,
    State,
    Stopping,
    StopRequested,
    Watch,
    attempt_of,
)
from sshlaunch.diagnose.hang import warn_of_stall
from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.rendezvous import Finding, find_deadlock
from sshlaunch.diagnose.verdict import (
    TIMED_OUT,
    judge,
    published,
    stopped_by_user,
)
from sshlaunch.diagnose.world import find_split
from sshlaunch.hosts.node import NodeReport, Order, combine
from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.plan.model import History, Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.errors import CHANGED, SAVES, LaunchError, LoginRefused, Unreachable
from sshlaunch.wire.job import Conclude, Steer, StopJob, is_final
from sshlaunch.wire.session import Mark
from sshlaunch.wire.status import JobState, Marks

STOPPED = 143
LONGEST_STEP = 1.0  # a longer time between two events means that we were suspended
LONGEST_BACKOFF = 60.0
RETRY_SECONDS, LONGEST_RETRY = 1.0, 15.0
FOLDING_SECONDS = 1.0
RESEND_SECONDS = 3.0
REMARK_AFTER = 3.0  # a faster reconnect is not reported
# How long to wait for a node that cannot be reached while the job is ending.
PATIENCE_AFTER_FAILURE = 60.0
PATIENCE_FOR_USER = 10.0
PATIENCE_PAST_TIMEOUT = 2.0
PATIENCE_IN_A_HURRY = 1.0

Actions = Iterator[Action]


def begin(
    spec: JobSpec, role: Role, token: str, plan: Plan | None, started: float | None
) -> tuple[State, list[Action]]:
    """The state of a new coordinator, and its first actions. `plan` is the last one stored."""
    state = State(spec, role, token, Attempt(None, "between"), started, joining=plan is not None)
    if role == "launcher":
        state.epoch, state.can_restart = [0, ""], True
    if plan:
        _adopt(state, plan)
    return state, [Watch(plan)] if plan else []


def decide(state: State, event: Event, now: float) -> list[Action]:
    """`now` is the Unix time."""
    if state.attempt.phase == "done":
        return []
    actions = list(_take(state, event, now))
    while True:
        attempt, phase = state.attempt, state.attempt.phase
        actions += _STEPS[phase](state, now)
        if state.attempt is attempt and attempt.phase == phase:
            return actions


# Events only change what we know.


def _take(state: State, event: Event, now: float) -> Actions:
    attempt = state.attempt
    match event:
        case Observed(reports):
            elapsed = min(max(now - (state.then or now), 0.0), LONGEST_STEP)
            state.then, state.awake = now, state.awake + elapsed
            for rank, (node, report) in enumerate(zip(attempt.nodes, reports, strict=True)):
                node.report = report
                _learn(state, report)
                yield from _check_link(state, rank, elapsed, now)
        case StopRequested(code, hurry):
            state.stop, state.hurry = state.stop or code, state.hurry or hurry
        case MarksSeen(marks):
            _learn(state, NodeReport(marks=marks))
        case LaunchWaits(launch) if launch == attempt.launch:
            attempt.has_waited, attempt.failing_since = True, None
        case LaunchPrepared(launch, plan) if launch == attempt.launch:
            attempt.prepared = plan
        case LaunchFailed(launch, error) if launch == attempt.launch:
            yield from _retry_or_refuse(state, error)
        case Found(plan) if attempt.phase == "searching":
            attempt.due = state.awake + RESEND_SECONDS
            wanted = max(attempt.seen_started, key=attempt_of)
            if plan and (wanted in plan.folders or plan.attempt > attempt_of(wanted)):
                _adopt(state, plan)
                yield Watch(plan)


def _learn(state: State, report: NodeReport) -> None:
    status, marks = report.status, report.marks
    state.newest = max(state.newest, status.get("epoch") or [], marks.get("epoch", []))
    state.ended = max(state.ended, marks.get("ended", -2))
    if "latest" in marks:
        state.attempt.seen_started.add(marks["latest"])
    if "stopped" in marks or status.get("cancelled"):  # the stop may not have reached every node
        stop = status.get("stop")
        state.stop = state.stop or (stop and stop.get("code")) or marks.get("stopped", STOPPED)
    state.can_restart = state.can_restart or bool(report.has_restart_data)


def _check_link(state: State, rank: int, elapsed: float, now: float) -> Actions:
    node, before = state.attempt.nodes[rank], state.attempt.nodes[rank].missed
    if node.report.reachable or node.report.gone:
        node.missed = node.awaited = 0.0
    elif node.report.dialled:
        node.missed = max(node.missed + elapsed, node.report.silence)
        if state.attempt.cause or (state.is_overdue(now) and not state.spec.detach):
            node.awaited += elapsed
    if state.attempt.phase == "running" and node.is_open:
        if node.missed <= REMARK_AFTER < before:
            yield Say(Notice("info", f"{node.report.name}: connected again"))
        elif before <= REMARK_AFTER < node.missed:
            yield Say(Notice("warning", f"{node.report.name}: the link is down; reconnecting"))


def _retry_or_refuse(state: State, error: LaunchError) -> Actions:
    """Retry a failed launch, or give up.

    A retry helps because a node that has just booted may have sshd before its disks or its driver.
    """
    attempt = state.attempt
    attempt.launch = None
    if attempt.failing_since is None:
        attempt.failing_since = state.awake
    failing = state.awake - attempt.failing_since
    may_pass = attempt.plan or (
        attempt.has_waited and (isinstance(error, Unreachable) or error.temporary)
    )
    is_lasting = isinstance(error, LoginRefused) or error.about in (CHANGED, SAVES)
    if is_lasting or not may_pass or failing > state.spec.orphan_timeout:
        lost = vacancies.lost_nodes(state)
        more = vacancies.has_spares(state) and vacancies.nodes_named_in(state, error) - lost
        if not more:
            attempt.refusal = error
        elif objections := vacancies.objections(state, lost | more):
            attempt.refusal = error
            yield from map(Say, objections)
        else:
            attempt.unusable, attempt.failing_since = attempt.unusable | more, None
        return
    attempt.due = state.awake + min(RETRY_SECONDS + failing / 10, LONGEST_RETRY)
    if _is_new(state, error.message):
        yield Say(Notice("warning", f"{error.message}; trying again"))


# The phases.


def _running(state: State, now: float) -> Actions:
    attempt = state.attempt
    for node in attempt.open_nodes:
        if node.report.gone:
            node.given_up = "the job is no longer there; the node may have been restarted"
        elif _has_waited_enough(state, node, now):
            why = f" ({node.report.problem.message})" if node.report.problem else ""
            node.given_up = f"no answer for {format_duration(round(node.missed))}{why}"
    if state.spec.detach and (hidden := _hidden_nodes(attempt)):
        yield from _give_up(state, hidden)
        return
    yield from _find_cause(state)
    _check_wiring(state)
    if attempt.cause and _is_new(state, "stopping"):
        yield Stopping(by_user=attempt.cause["reason"] == "user")
    yield from _end_leftovers(state)
    yield from _check_steering(state, now)
    yield from _leave_marks(state)
    if attempt.cause and (state.stop or state.steers):
        cause, cancel = attempt.cause, bool(state.stop)
        order = StopJob(cause=cause, cancel=cancel, hurry=state.hurry)
        for rank, node in enumerate(attempt.nodes):
            if not node.is_finished or (cancel and not node.report.status.get("cancelled")):
                yield from _tell(state, rank, order)
    if all(node.report.dialled for node in attempt.nodes):
        if state.joining or all(node.report.status.get("started") for node in attempt.nodes):
            yield from _announce(state, "running")
        state.joining = False
    yield from _remark(state)
    if not attempt.open_nodes:
        attempt.verdict = judge(state.plan, state.node_states, attempt.cause, state.spec)
        _enter(state, "between")


def _between(state: State, now: float) -> Actions:
    attempt, verdict = state.attempt, state.attempt.verdict
    if verdict is None:  # no attempt has started
        if state.stop:
            yield from _propose(state, stopped_by_user(state.stop))
        elif state.can_restart:
            yield from _launch(state, now)
        else:
            report = [Notice("error", "the launcher ended before it recorded the job's start")]
            yield from _propose(state, Outcome("lost", 255, report))
    elif attempt.is_superseded:
        yield from _cancel_launch(state)
        _enter(state, "searching")
    elif final := published(node.report.status for node in attempt.nodes):
        yield from _propose(state, final)
    elif not state.is_restart_due:
        yield from _propose(state, verdict)
    elif state.stop:
        yield from _propose(
            state, replace(stopped_by_user(state.stop), unreached=verdict.unreached)
        )
    elif state.is_overdue(now) and (state.can_restart or state.role == "observer"):
        yield from _propose(state, replace(TIMED_OUT, unreached=verdict.unreached))
    elif state.is_steered_by_another or state.role == "observer":
        yield from _cancel_launch(state)
        yield from _announce(state, "restarting")
    elif (
        verdict.unreached and not vacancies.has_spares(state)
    ) or state.ended >= state.plan.attempt:
        yield from _propose(state, verdict)
    elif objections := vacancies.objections(state, vacancies.lost_nodes(state)):
        yield from _propose(state, replace(verdict, report=[*objections, *verdict.report]))
    elif state.steers and state.can_restart:
        yield from _launch(state, now)
    else:
        yield from _cancel_launch(state)
        yield from _step_in(state, verdict, now)


def _searching(state: State, now: float) -> Actions:
    attempt = state.attempt
    yield from _leave_marks(state)
    if attempt.due is None or state.awake >= attempt.due:
        if state.awake - attempt.since > state.spec.ssh.connect_timeout + PATIENCE_FOR_USER:
            _enter(state, "done")
            yield GiveUp(
                Unreachable("the job has been restarted, but no node has the new attempt's plan")
            )
        else:
            attempt.due = float("inf")
            yield Search()


def _concluding(state: State, now: float) -> Actions:
    attempt, outcome = state.attempt, state.attempt.proposal
    assert outcome is not None
    if attempt.is_superseded:
        _enter(state, "searching")
        return
    outcome = published(node.report.status for node in attempt.nodes) or outcome
    # Nobody can dispute the success of a foreground job, so that costs no round trip.
    is_shared = state.spec.detach or state.role != "launcher" or outcome.exit_code != 0
    is_disputable = state.is_restart_due or attempt.is_open_to_doubt
    waiting, unsure = False, []
    for rank, node in enumerate(attempt.nodes):
        report = node.report
        is_asked = is_shared and not outcome.unreached and not report.gone
        lacks_verdict = is_asked and not is_final(report.status.get("result"))
        if lacks_verdict:
            order = Conclude(result=outcome.to_json(), everyone=True)
            yield from _tell(state, rank, order)
        if (lacks_verdict and is_disputable) or (
            state.is_restart_due and _lacks_marks(state, node)
        ):
            unsure.append(node)
            waiting = waiting or report.gone or not node.given_up
        waiting = waiting or (lacks_verdict and report.reachable)
    yield from _leave_marks(state)
    if waiting and state.awake - attempt.since < _patience(state, PATIENCE_FOR_USER, now):
        return
    unreached = dict.fromkeys([*outcome.unreached, *(node.report.name for node in unsure)])
    _enter(state, "done")
    yield Finish(replace(outcome, unreached=list(unreached)))


_STEPS: dict[Phase, Callable[[State, float], Actions]] = {
    "running": _running,
    "between": _between,
    "searching": _searching,
    "concluding": _concluding,
    "done": lambda state, now: iter(()),
}


# While an attempt runs.


def _has_waited_enough(state: State, node: NodeView, now: float) -> bool:
    spec, nodes = state.spec, state.attempt.nodes
    if node.report.reachable or not node.report.dialled:
        return False
    # Losing contact with a detached job does not end it, since its nodes watch each other. But when
    # all other nodes have finished, no node is left to notice that this one is missing.
    others = [other.report for other in nodes if other is not node]
    is_last = bool(others) and all(
        other.gone or (other.drained and other.reachable) for other in others
    )
    if (is_last or not spec.detach) and node.missed > spec.orphan_timeout:
        return True
    if node.report.locked_out:
        return not spec.detach or state.attempt.cause is not None
    if state.attempt.is_superseded:
        return node.missed > PATIENCE_FOR_USER
    accused = {stop.get("node") for other in others if (stop := other.status.get("stop"))}
    if state.stop or nodes.index(node) in accused:  # its peers have already waited
        patience = PATIENCE_FOR_USER
    else:
        patience = spec.orphan_timeout if state.has_restarts else PATIENCE_AFTER_FAILURE
    return node.awaited > _patience(state, min(patience, spec.orphan_timeout), now)


def _hidden_nodes(attempt: Attempt) -> list[NodeView]:
    """Return the unreachable nodes that keep us from knowing whether a detached job is over."""
    if all(node.given_up and not node.report.gone for node in attempt.nodes):
        return attempt.nodes
    return [] if attempt.cause else [n for n in attempt.nodes if n.report.locked_out and n.is_open]


def _find_cause(state: State) -> Actions:
    attempt = state.attempt
    if attempt.cause is None and state.stop:
        attempt.cause = {"reason": "user", "code": state.stop}
    for node in attempt.nodes if attempt.cause is None else ():
        stop = node.report.status.get("stop")
        if stop or (node.given_up and not node.is_finished):
            attempt.cause = {"reason": "peer"}
            # With --end-with-master, only the verdict can tell whether a failure came too late.
            has_failed = stop and stop["reason"] == "failure" and not state.spec.end_with_master
            if has_failed and attempt.open_nodes:
                yield Say(
                    Notice("info", f"a process failed on {node.report.name}; stopping the job")
                )
            return


def _check_wiring(state: State) -> None:
    """Stop the attempt if its nodes are deadlocked, or train apart. That needs fresh reports."""
    attempt = state.attempt
    is_fresh = all(node.report.reachable or node.is_finished for node in attempt.nodes)
    may_judge = is_fresh and state.steers and not attempt.cause
    facts = state.plan, state.node_states if may_judge else [], state.spec
    if fault := _once_it_lasts(state, find_deadlock(*facts)) or find_split(*facts):
        attempt.cause = {"reason": "wiring", "detail": fault.text, "hint": fault.hint or ""}


def _once_it_lasts(state: State, finding: Finding | None) -> Notice | None:
    attempt, text = state.attempt, finding.notice.text if finding else ""
    if text != attempt.deadlock[0]:
        attempt.deadlock = text, state.awake
    return (
        finding.notice
        if finding and state.awake - attempt.deadlock[1] >= finding.patience
        else None
    )


def _end_leftovers(state: State) -> Actions:
    """Stop leftover daemons once every node's command has ended. Until then they may be in use.

    With --end-with-master, first stop the other nodes' commands when node 0's has ended.
    """
    nodes = state.attempt.nodes
    due = [rank for rank, node in enumerate(nodes) if not node.is_finished]
    if not all(nodes[rank].report.status.get("is_lingering") for rank in due):
        is_over = state.spec.end_with_master and "ended" in nodes[0].report.status
        due = [rank for rank in due if rank and is_over]
    for rank in () if state.attempt.cause else due:
        yield from _tell(state, rank, StopJob(cause={"reason": "done"}, cancel=False, hurry=False))


def _check_steering(state: State, now: float) -> Actions:
    """A successor takes a running job over at once. Later, we take over only if nobody steers."""
    nodes = state.attempt.nodes
    is_live = any(node.report.reachable and not node.is_finished for node in nodes)
    is_ours = is_live and state.may_steer and all(node.report.dialled for node in nodes)
    if is_ours and not state.steers and (state.joining or not state.is_steered_by_another):
        _claim(state, now)
    if state.steers:
        yield from _ask_to_steer(state)
    elif state.epoch and _is_new(state, "deposed"):
        yield Say(Notice("info", "another coordinator has taken over; this one only watches"))


def _once_for_all(state: State, found: list[tuple[str, str]]) -> list[str]:
    """Hold what one host says for a moment, since the others may be about to say the same."""
    nodes, times = state.attempt.nodes, Counter(text for _, text in found)
    is_over = not state.attempt.open_nodes

    def is_due(text: str) -> bool:
        waited = state.awake - state.attempt.first_heard.setdefault(text, state.awake)
        return is_over or times[text] >= len(nodes) or waited >= FOLDING_SECONDS

    return fold_by_text([one for one in found if is_due(one[1]) and _is_new(state, one)])


def _remark(state: State) -> Actions:
    attempt = state.attempt
    reports = [node.report for node in attempt.nodes]
    notes = [(one.name, text) for one in reports for text in one.status.get("notes", [])]
    yield from (Say(Notice("info", line)) for line in _once_for_all(state, notes))
    warnings = [(one.name, text) for one in reports for text in one.status.get("warnings", [])]
    yield from (Say(Notice("warning", line)) for line in _once_for_all(state, warnings))
    if attempt.cause:
        return
    if state.spec.hang_timeout:
        stall = warn_of_stall(state.node_states, state.spec.hang_timeout)
        if stall and _is_new(state, stall):  # warn once: every checkpoint may stall that long
            yield Say(stall)
    # A job that trains without printing is not silent.
    output = sum(report.collected + report.status.get("beats", 0) for report in reports)
    limit = state.spec.idle_warning
    if output != attempt.output[0] or any(report.held for report in reports):
        attempt.output = output, state.awake
    is_silent = limit and state.awake - attempt.output[1] >= limit
    can_see = all(not one.debugging and (one.reachable or one.drained) for one in reports)
    if is_silent and can_see and _is_new(state, ("silent", output)):
        yield ShowStacks(limit)


# Between attempts.


def _launch(state: State, now: float) -> Actions:
    attempt = state.attempt
    number = attempt.plan.attempt + 1 if attempt.plan else 0
    if (error := attempt.refusal) and attempt.verdict and attempt.verdict.unreached:
        report = [Notice("warning", error.message, error.hint), attempt.verdict.report[-1]]
        yield from _propose(state, replace(attempt.verdict, report=report))
    elif error:
        report = [Notice("error", error.message, error.hint)]
        yield from _propose(state, Outcome("failed", error.exit_code, report))
    elif attempt.prepared:
        plan, state.started = attempt.prepared, state.started or now
        later = vacancies.starting_later(state, plan)
        _adopt(state, plan)
        yield Start(plan, later)
    elif attempt.launch is None:
        if attempt.verdict and attempt.due is None:
            yield from _announce_restart(state, attempt.verdict, number)
        if state.awake >= (attempt.due or 0.0) and not _may_run_on(state):
            attempt.launch = state.launches = state.launches + 1
            if attempt.plan is None:
                yield Launch(attempt.launch, number, History(), [])
                return
            vacant, warnings = vacancies.find_vacancies(state)
            yield from (Say(warning) for warning in warnings if _is_new(state, warning))
            yield Launch(attempt.launch, number, vacancies.next_history(state), vacant)


def _may_run_on(state: State) -> bool:
    """Whether the last attempt may still be running on a node that we gave up on."""
    nodes = [node for node in state.attempt.nodes if not (node.is_finished or node.report.gone)]
    return any(node.report.reachable or state.awake < state.attempt.stopped_by for node in nodes)


def _announce_restart(state: State, failure: Outcome, number: int) -> Actions:
    pause = min(2.0 ** min(number - 1, 10), LONGEST_BACKOFF) if number > 1 else 0.0
    state.attempt.due = state.awake + pause
    yield from _announce(state, "restarting")
    for rank in range(len(state.attempt.nodes)):
        yield Send(rank, Conclude(result={"state": "restarting"}, everyone=True))
    for notice in failure.report:
        yield Say(notice._replace(level="warning") if notice.level == "error" else notice)
    when = f"restart {number} of {state.spec.max_restarts}"
    when += f" in {format_duration(pause)}" if pause else ""
    if failure.unreached:
        pause = max(pause, round(vacancies.time_to_stop(state)))
        state.attempt.stopped_by = state.awake + pause
        when = (
            f"restart {number} of {state.spec.max_restarts} in {format_duration(pause)}, when the"
            f" job has had time to stop by itself on {fold_names(failure.unreached)}"
        )
    yield Say(Notice("warning", when))


def _step_in(state: State, verdict: Outcome, now: float) -> Actions:
    """Take over a restart that no coordinator handles.

    Only a live agent can give us the variables.
    """
    nodes = state.attempt.nodes
    reached = [node.report for node in nodes if node.report.reachable or node.report.gone]
    if not reached:
        if all(node.missed > state.spec.orphan_timeout or node.report.locked_out for node in nodes):
            yield from _give_up(state, nodes)
        return
    if state.may_steer:
        if not state.steers:
            _claim(state, now)
        yield from _ask_to_steer(state)
        if state.can_restart or any(
            one.has_restart_data is None and not one.gone for one in reached
        ):
            return
    note = Notice("warning", "the job was not restarted, since no coordinator was there to do it")
    yield from _propose(state, replace(verdict, report=[note, *verdict.report]))


def _cancel_launch(state: State) -> Actions:
    if state.attempt.launch is not None:
        state.attempt.launch = state.attempt.prepared = None
        yield CancelLaunch()


def _propose(state: State, outcome: Outcome) -> Actions:
    yield from _cancel_launch(state)
    state.attempt.proposal = outcome
    _enter(state, "concluding")


# Orders.


def _tell(state: State, rank: int, order: Order) -> Actions:
    """Send an order when it is new, on each new connection, and again every few seconds."""
    node = state.attempt.nodes[rank]
    connection, last, when = node.told.get(order.op(), (None, None, 0.0))
    if (connection, last) != (node.report.connection, order) or state.awake - when > RESEND_SECONDS:
        node.told[order.op()] = node.report.connection, order, state.awake
        yield Send(rank, order)


def _wanted_marks(state: State) -> Marks:
    if state.stop and state.has_restarts:
        return {"stopped": state.stop}
    if state.attempt.phase == "concluding" and state.is_restart_due:
        return {"ended": state.plan.attempt}
    return {}


def _lacks_marks(state: State, node: NodeView) -> bool:
    wanted, marks = _wanted_marks(state), node.report.marks
    if "stopped" in marks:
        return False
    return "stopped" in wanted or marks.get("ended", -2) < wanted.get("ended", -2)


def _leave_marks(state: State) -> Actions:
    for rank, node in enumerate(state.attempt.nodes):
        if _lacks_marks(state, node):
            yield from _tell(state, rank, Mark(job=state.plan.job_id, marks=_wanted_marks(state)))


def _claim(state: State, now: float) -> None:
    # The time breaks a tie with coordinators that only the unreachable nodes know about.
    state.epoch = state.newest = [max(state.newest[0], int(now)) + 1, state.token]


def _ask_to_steer(state: State) -> Actions:
    for rank, node in enumerate(state.attempt.nodes):
        report = node.report
        is_unasked = report.has_restart_data is None and not state.can_restart
        if (
            state.epoch
            and report.reachable
            and (report.status["epoch"] < state.epoch or is_unasked)
        ):
            yield from _tell(state, rank, Steer(epoch=state.epoch))


def _announce(state: State, job_state: JobState) -> Actions:
    if state.announced != job_state:
        state.announced = job_state
        yield Announce(job_state)


def _give_up(state: State, nodes: list[NodeView]) -> Actions:
    failures = [
        (node.report.name, node.report.problem or Unreachable("no answer")) for node in nodes
    ]
    error = combine(failures, "cannot reach the job")
    _enter(state, "done")
    yield GiveUp(Unreachable(error.message, error.hint))


# Keeping track.


def _adopt(state: State, plan: Plan) -> None:
    nodes = [NodeView(NodeReport(node.host)) for node in plan.nodes]
    state.attempt, state.announced = Attempt(plan, "running", nodes, state.awake), None


def _enter(state: State, phase: Phase) -> None:
    state.attempt.phase, state.attempt.since, state.attempt.due = phase, state.awake, None


def _patience(state: State, usual: float, now: float) -> float:
    if state.hurry:
        return min(usual, PATIENCE_IN_A_HURRY)
    return min(usual, PATIENCE_PAST_TIMEOUT) if state.is_overdue(now) and not state.stop else usual


def _is_new(state: State, topic: object) -> bool:
    is_new = topic not in state.attempt.said
    state.attempt.said.add(topic)
    return is_new
