"""From a spec, a schedule and a target to source code and a launch plan."""
