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
	var backups []*backup
	for _, family := range model.Families {
		b, saveErr := save(ctx, family)
		if b != nil {
			backups = append(backups, b)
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
	for _, b := range backups {
		err = errors.Join(err, b.restoreIfFlushed(ctx, b.saved))
	}
	return err
}

// backup is one family's rules, as iptables-save printed them.
type backup struct {
	command
	saved string
}

// save returns a family's rules and creates the canary, or returns nil if there is nothing
// that could be put back. A backup that comes with an error must still be restored.
func save(ctx context.Context, family model.Family) (*backup, error) {
	c, err := find(ctx, family)
	if err != nil {
		return nil, err
	}
	saved, err := c.sibling(ctx, "-save", "")
	if err != nil {
		return nil, err
	}
	have := Parse(saved)
	if len(have) == 0 || have.Illegible(canary.Table) {
		return nil, nil
	}
	return &backup{c, saved}, c.ensure(ctx, sharedSet{chains: []Chain{canary}})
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
