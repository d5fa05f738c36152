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

// Builtin makes the interfaces that a record marks as Builtin, and passes the record's
// Steps to another driver.
type Builtin struct{ Driver }

// Add implements Driver. It makes each builtin interface at its place among the steps.
func (d Builtin) Add(ctx context.Context, rec *model.Attachment, netns *sandbox.Netns, res *current.Result) (*current.Result, error) {
	done := 0
	for _, iface := range rec.Interfaces {
		if iface.Builtin == nil {
			continue
		}
		before, err := d.addSteps(ctx, rec, done, iface.Builtin.StepsBefore, netns, res)
		if err != nil {
			return nil, err
		}
		done = iface.Builtin.StepsBefore
		veth := &builtinVeth{BuiltinVeth: iface.Builtin, iface: iface, netns: netns}
		own, err := veth.add(ctx, rec.ContainerID)
		err = errors.Join(err, context.Cause(ctx))
		if err != nil {
			rec.Steps = rec.Steps[:done]
			return nil, err
		}
		res = result.Merge(before, own, iface.Name, netns.Path)
	}
	return d.addSteps(ctx, rec, done, len(rec.Steps), netns, res)
}

// addSteps has the other driver run rec.Steps[from:to]. If that fails, it leaves in rec.Steps what
// remains to be undone: the steps before from, and those whose rollback failed.
func (d Builtin) addSteps(
	ctx context.Context, rec *model.Attachment, from, to int, netns *sandbox.Netns, prev *current.Result,
) (*current.Result, error) {
	if from == to {
		return prev, nil
	}
	part := *rec
	part.Steps = rec.Steps[from:to]
	res, err := d.Driver.Add(ctx, &part, netns, prev)
	if err != nil {
		rec.Steps = slices.Concat(rec.Steps[:from], part.Steps)
	}
	return res, err
}
