// Package plugin is the process's side of the CNI protocol: environment and
// standard input in, one JSON document out.
//
// It does not use the CNI library's skel package, which refuses container IDs
// that we accept, drops the context of errors, and checks for the host's own
// namespace only after the command has run.
package plugin
