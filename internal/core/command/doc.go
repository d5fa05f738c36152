// Package command is the plumbing of the operator's commands, for all the programs: the
// root command, the shared flags, timeouts, exit statuses, and output as tables or JSON.
//
// A program makes one [Program], builds its cobra commands around it, and calls
// [Program.Execute]. This package builds on every system, and package hostcommand adds what needs a node.
//
// The package is linked into every CNI call, so it does no work at package level.
package command
