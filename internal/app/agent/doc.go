// Package agent is nomad-bridge-agent, which keeps the host in line with the ledger between calls.
//
// It runs a few duties side by side, each on a pace.Runner:
//
//   - heal.go turns the kernel's events into repairs, and fight.go spaces those out.
//   - sweep.go does what `repair`, `gc` and `doctor` do, at intervals.
//   - docker.go attaches allocations again after a restart of dockerd.
//   - ended.go removes the allocations that have ended without a DEL.
//   - hostaddrs.go has UDP flows follow the host's addresses.
//   - answers.go answers the questions of nomad-bridge, and status.go one of them.
//   - health.go feeds systemd's watchdog, and exporter.go serves /metrics and /healthz.
//
// Features add duties through core/duty, answers through core/answer, and commands through core/hostcommand.
//
// Each duty does its work through the same code as the operator's commands. All that the
// agent knows is in the ledger, so it may be killed at any moment.
//
// An event only says where to look. A change of the rules needs no repair if some transaction has found them
// in order since. For a link, the agent compares the shared links and those of the containers that the event
// names. Neither look takes a lock, and a call that is under way gets a moment to account for a change. So
// the calls' changes and the agent's own start no repair.
//
// A call does not tell the agent how it went. The agent counts calls by following the history.
package agent
