// Package command is the plumbing of the operator's commands, for all three programs: the
// root command, the shared flags, timeouts, exit statuses, and output as tables or JSON.
//
// A program makes one [Program], builds its cobra commands around it, and calls
// [Program.Execute]. A feature brings commands by implementing the optional interfaces in
// feature.go.
//
// The package is linked into every CNI call, so it does no work at package level.
package command
