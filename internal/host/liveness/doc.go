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
package liveness
