package cnierr_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/lock"
)

func TestCodeOf(t *testing.T) {
	delegate := func(code uint) error { return fmt.Errorf("delegate a: %w", types.NewError(code, "failed", "")) }
	for name, c := range map[string]struct {
		err  error
		want cnierr.Code
	}{
		"plain":               {errors.New("failed"), 106},
		"wrapped":             {fmt.Errorf("step: %w", cnierr.Config.Errorf("bad")), 7},
		"outer code":          {cnierr.Incomplete.Wrap(delegate(7)), 107},
		"first of several":    {errors.Join(cnierr.PortTaken.Errorf("taken"), cnierr.IO.Errorf("full")), 102},
		"lock":                {cnierr.IO.Wrap(lock.ErrHeld), 11},
		"deadline":            {cnierr.Delegate.Wrap(context.DeadlineExceeded), 11},
		"signal":              {context.Canceled, 11},
		"delegate's own":      {delegate(11), 11},
		"delegate, no code":   {delegate(0), 100},
		"delegate, catch-all": {delegate(999), 100},
		"unknown container":   {delegate(3), 100},
	} {
		if got := cnierr.CodeOf(c.err); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
	if err := cnierr.IO.Wrap(nil); err != nil {
		t.Errorf("Wrap(nil) is %v", err)
	}
}

func TestMessages(t *testing.T) {
	err := errors.Join(errors.New("link not found"), fmt.Errorf("open a: %w\n", syscall.ENOENT)) //nolint:revive // programs end their errors so
	if got := cnierr.Message(err); got != "link not found; open a: no such file or directory" {
		t.Errorf("Message: %q", got)
	}
	if got := cnierr.TeardownMessage(err); got != "link missing; open a: path is missing" {
		t.Errorf("TeardownMessage: %q", got)
	}
}
