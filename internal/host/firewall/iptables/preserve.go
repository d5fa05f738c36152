package iptables

import (
	"context"
	"errors"
	"fmt"
	"time"

	"nomad-bridge-cni/internal/model"
)

// canary is an empty chain whose loss proves a flush. Any other chain may be made
// again at once by its owner.
var canary = Chain{"filter", "NOMAD-CNI-RELOAD"}

// Preserve runs reload, and puts every program's rules back if that has flushed them,
// as older releases of firewalld do.
func Preserve(ctx context.Context, reload func() error) (err error) {
	var undo []func(context.Context) error
	for _, family := range model.Families {
		c, saveErr := find(ctx, family)
		if absent(family, saveErr) {
			continue
		}
		var saved string
		if saveErr == nil {
			saved, saveErr = c.sibling(ctx, "-save", "")
		}
		if have := Parse(saved); saveErr == nil && len(have) > 0 && !have.Illegible(canary.Table) {
			saveErr = c.ensure(ctx, sharedSet{chains: []Chain{canary}})
			undo = append(undo, func(ctx context.Context) error { return c.restoreIfFlushed(ctx, saved) })
		}
		if saveErr != nil && !absent(family, saveErr) {
			err = errors.Join(err, fmt.Errorf("save the rules before a reload: %w", saveErr))
		}
	}
	if err == nil {
		err = reload()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*lockWait*time.Second)
	defer cancel()
	for _, restore := range undo {
		err = errors.Join(err, restore(ctx))
	}
	return err
}

func (c command) restoreIfFlushed(ctx context.Context, saved string) error {
	have, err := c.list(ctx)
	if err != nil {
		return err
	}
	if !have.has(canary) {
		_, err = c.sibling(ctx, "-restore", saved, "--wait", fmt.Sprint(lockWait))
		return err
	}
	var s script
	s.remove(have, canary)
	return c.write(ctx, s)
}
