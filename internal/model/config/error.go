package config

import (
	"errors"
	"fmt"

	"nomad-bridge-cni/internal/model/cnierr"
)

// Error is a fault in a configuration. It reads "field: cause; fix", without the
// parts that are empty.
type Error struct {
	// Field is a path within our entry, such as "delegates[1].ipam.subnet".
	Field      string
	Cause, Fix string
}

// Faultf returns an error with the code cnierr.Config.
func Faultf(field, causeFormat string, args ...any) *Error {
	return &Error{Field: field, Cause: fmt.Sprintf(causeFormat, args...)}
}

// Fixf says what to do about the fault, and returns e.
func (e *Error) Fixf(format string, args ...any) *Error {
	e.Fix = fmt.Sprintf(format, args...)
	return e
}

// FaultOf returns the Error within err. If there is none, it makes one with err as its Cause.
func FaultOf(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	return &Error{Cause: cnierr.Message(err)}
}

// Problem returns the message without the fix, on one line.
func (e *Error) Problem() string { return cnierr.Message(&Error{Field: e.Field, Cause: e.Cause}) }

// Code implements cnierr.Coded.
func (e *Error) Code() cnierr.Code { return cnierr.Config }

func (e *Error) Error() string {
	text := e.Cause
	if e.Field != "" {
		text = e.Field + ": " + text
	}
	if e.Fix != "" {
		text += "; " + e.Fix
	}
	return text
}
