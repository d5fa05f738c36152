package driver

import (
	"context"
	"errors"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/result"
)

// This file is the driver that does the work of the stock bridge and host-local
// plugins in this process, and leaves what they would have left: the same links,
// addresses, routes, leases and result.
//
// It has nothing of its own to undo or check. The record names its links and leases,
// and they are removed and verified by that under either driver.

// Builtin makes the interfaces that a record marks as Builtin, and passes the record's
// Steps to another driver.
type Builtin struct{ Driver }

// Add implements driver.Driver.
func (d Builtin) Add(ctx context.Context, rec *model.Attachment, netns *sandbox.Netns, res *current.Result) (_ *current.Result, err error) {
	done := 0
	runUpTo := func(end int) (err error) {
		if end == done {
			return nil
		}
		part := *rec
		part.Steps = rec.Steps[done:end]
		if res, err = d.Driver.Add(ctx, &part, netns, res); err != nil {
			rec.Steps = slices.Concat(rec.Steps[:done], part.Steps)
		}
		done = end
		return err
	}
	for _, iface := range rec.Interfaces {
		if iface.Builtin == nil {
			continue
		}
		if err := runUpTo(iface.Builtin.After); err != nil {
			return nil, err
		}
		own, err := (&port{BridgePort: iface.Builtin, iface: iface, netns: netns}).add(ctx, rec.ContainerID)
		if err = errors.Join(err, context.Cause(ctx)); err != nil {
			rec.Steps = rec.Steps[:done]
			return nil, err
		}
		res = result.Merge(res, own, iface.Name, netns.Path)
	}
	err = runUpTo(len(rec.Steps))
	return res, err
}
