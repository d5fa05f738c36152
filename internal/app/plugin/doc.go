// Package plugin is the process's side of the CNI protocol: environment and
// standard input in, one JSON document out.
//
// It does not use the CNI library's skel package, which refuses container IDs
// that we accept, drops the context of errors, and checks for the host's own
// namespace only after the command has run.
//
// A call lasts only milliseconds, so what a process does once costs as much as its work. That is why
// files and netlink bypass Go's poller, and why a test keeps libcni, with its HTTP client, out of
// the binary. Beside each such measure, a comment says what a call would lose without it.
package plugin
