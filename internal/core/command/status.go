package command

import (
	"errors"
	"fmt"
	"os"

	"nomad-bridge-cni/pkg/lock"
)

// Status is an exit status. The values are a public promise.
type Status int

// The exit statuses.
const (
	StatusOK Status = 0
	// StatusProblem is a fault on the host: one that was found, or could not be mended.
	StatusProblem Status = 1
	// StatusUsage is a wrong flag, argument or input file.
	StatusUsage Status = 2
	// StatusUnable is a command that lacked privilege, or could not get a lock.
	StatusUnable Status = 3
)

// exitError is an error with its exit status. If err is nil, the output has said all.
type exitError struct {
	status Status
	err    error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }

// Usage marks err as a fault in what the operator has typed or written.
func Usage(err error) error { return exitError{StatusUsage, err} }

// Usagef is Usage for a formatted error.
func Usagef(format string, args ...any) error { return Usage(fmt.Errorf(format, args...)) }

// ProblemsShown ends a command with StatusProblem, after its output has said what is wrong.
func ProblemsShown() error { return exitError{status: StatusProblem} }

// WithStatus gives an error of a command's work its exit status, unless it has one or is nil.
// An error that reaches Execute without a status counts as one of usage.
func WithStatus(err error) error {
	_, hasStatus := errors.AsType[exitError](err)
	switch {
	case err == nil || hasStatus:
		return err
	case errors.Is(err, lock.ErrHeld) || errors.Is(err, os.ErrPermission):
		return exitError{StatusUnable, err}
	}
	return exitError{StatusProblem, err}
}

// RequireRoot fails with StatusUnable for any other user. what completes "only root can".
func RequireRoot(what string) error {
	if os.Geteuid() == 0 {
		return nil
	}
	return exitError{StatusUnable, fmt.Errorf("only root can %s; run it with sudo", what)}
}
