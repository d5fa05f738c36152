package command

import (
	"io"
	"os"
	"time"

	"nomad-bridge-cni/internal/model/config"
)

// Process is a program's view of its process.
type Process struct {
	Env            []string
	Getenv         func(string) string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Exit ends a process that has outlasted its timeout.
	Exit func(status int)
}

// OwnProcess returns the process that calls it.
func OwnProcess() Process {
	return Process{Env: os.Environ(), Getenv: os.Getenv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Exit: os.Exit}
}

// Watchdog ends the process once its timeout and the time for cleaning up have passed.
// A context cannot end a system call that hangs, as on a dead mount or a full pipe. The
// next call undoes whatever this one leaves. report says so and returns the exit status.
func (p Process) Watchdog(options config.Options, report func() int) (stop func() bool) {
	const cleanupStages = 3
	return time.AfterFunc(options.Timeout+cleanupStages*options.CleanupTime(), func() {
		time.AfterFunc(time.Second, func() { p.Exit(1) }) // the report may hang as well
		p.Exit(report())
	}).Stop
}
