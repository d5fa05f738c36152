package cnierr

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/pkg/lock"
)

// Code is the "code" of a CNI error. The values are a public promise.
type Code uint

// Codes below 100 come from the CNI specification.
const (
	Version     Code = 1
	Environment Code = 4
	IO          Code = 5
	Decode      Code = 6
	Config      Code = 7
	Retry       Code = 11
	Unavailable Code = 50
)

// Codes from 100 on are this plugin's own.
const (
	Delegate        Code = 100
	InterfaceExists Code = 101
	PortTaken       Code = 102
	AddressTaken    Code = 103
	NoAddress       Code = 104
	ContainerBroken Code = 105
	Host            Code = 106
	Incomplete      Code = 107
)

// Codes lists them all.
func Codes() []Code {
	return []Code{
		Version, Environment, IO, Decode, Config, Retry, Unavailable,
		Delegate, InterfaceExists, PortTaken, AddressTaken, NoAddress, ContainerBroken, Host, Incomplete,
	}
}

// Coded is an error that knows its code.
type Coded interface {
	error
	Code() Code
}

type coded struct {
	code Code
	error
}

func (c coded) Code() Code    { return c.code }
func (c coded) Unwrap() error { return c.error }

// Errorf is fmt.Errorf with a code.
func (c Code) Errorf(format string, args ...any) error {
	return coded{c, fmt.Errorf(format, args...)}
}

// Wrap gives err the code. It returns nil for nil.
func (c Code) Wrap(err error) error {
	if err == nil {
		return nil
	}
	return coded{c, err}
}

// CodeOf returns the code that a runtime should see for err.
func CodeOf(err error) Code {
	interrupted := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	if interrupted || errors.Is(err, lock.ErrHeld) {
		return Retry
	}
	if ours, ok := errors.AsType[Coded](err); ok {
		return ours.Code()
	}
	if theirs, ok := errors.AsType[*types.Error](err); ok {
		return codeOfDelegate(theirs)
	}
	return Host
}

// codeOfDelegate passes a delegate's code on, unless it says nothing or would mislead the runtime.
func codeOfDelegate(err *types.Error) Code {
	switch err.Code {
	case types.ErrUnknown, types.ErrInternal:
		return Delegate
	case types.ErrUnknownContainer: // this would tell the runtime to skip DEL
		return Delegate
	default:
		return Code(err.Code)
	}
}

// Message returns the whole of err, joined errors included, on one line.
func Message(err error) string {
	return strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; ")
}

// CauseAndFix takes apart a stored warning, which ends with its fix if it has one. If it has none,
// the fix is defaultFix.
func CauseAndFix(message, defaultFix string) (cause, fix string) {
	const separator = "; "
	at := strings.LastIndex(message, separator)
	if at < 0 {
		return message, defaultFix
	}
	return message[:at], message[at+len(separator):]
}

// TeardownMessage is Message without the two phrases that make go-cni, and so
// Nomad, take a failed DEL for a success.
func TeardownMessage(err error) string {
	return strings.NewReplacer(
		"not found", "missing",
		"no such file or directory", "path is missing",
	).Replace(Message(err))
}
