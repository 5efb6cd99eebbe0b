"""One job's life: connect, survey, plan, reserve, start, supervise, stop, report."""
