// Package liveness is the one judge of whether containers still run. It changes nothing.
//
// It answers alive, gone or unknown. What it could not see is unknown, and only gone frees anything.
//
// A container with a record is judged by its links, which the kernel shows by the namespace's ID
// even when no path leads there: see [Of]. That is enough to stop serving it. To remove the record
// and free its addresses takes a [Proof]. A [Judge] makes that, and also asks whether Docker will
// bring the container back.
//
// A lease or a rule with no record is judged by a [Scan], which lists the addresses in all other
// network namespaces. Its [Depth] says how far it searches for them.
//
// A missing namespace path proves nothing, since a process may still hold the namespace. So ADD gives each
// namespace a large random ID, which the kernel answers for until the namespace dies.
//
// A scan finds an owner alive if a namespace has its address. The owner is unknown while its ADD runs,
// while a namespace that is named after it is still connected, or if the scan failed or was too shallow.
// The deepest scan needs the host's PID namespace and /proc, and CAP_SYS_PTRACE. No scan finds a namespace
// that has no ID and that only a socket holds, so such a stock container on macvlan or ipvlan counts as gone.
package liveness
