package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// TableName is our table, in the inet family.
const TableName = "nomad_cni"

var table = &nft.Table{Name: TableName, Family: nft.TableFamilyINet}

// Diff implements firewall.Syncer.
func (c *Conn) Diff(ctx context.Context, want model.Rules) (firewall.Report, error) {
	defer c.Close() // drops whatever was queued
	report, _, err := c.diff(ctx, want)
	return report, err
}

// Apply implements firewall.Syncer. It removes our table once nothing needs it,
// and what stock plugins wrote in nftables for removed containers.
func (c *Conn) Apply(ctx context.Context, want model.Rules) (firewall.Report, error) {
	report, activate, err := c.diff(ctx, want)
	if err != nil {
		c.Close()
		return report, err
	}
	if err := c.commit(ctx); err != nil || !activate {
		return report, err
	}
	// The kernel refuses to add a chain in the transaction that activates its table.
	c.nft.AddTable(table)
	return report, c.commit(ctx)
}

// Update implements firewall.Syncer.
func (c *Conn) Update(ctx context.Context, before, after []model.PortSet) (commits uint32, err error) {
	change := updateOf(before, after)
	if len(change.stale)+len(change.missing) == 0 {
		return 0, nil
	}
	if err := c.open(ctx); err != nil {
		return 0, err
	}
	if err := c.queueElements(change); err != nil {
		c.Close()
		return 0, err
	}
	return 1, c.commit(ctx)
}

// diff queues the transaction that would end the difference, and says whether the
// table has to be activated after it.
func (c *Conn) diff(ctx context.Context, want model.Rules) (report firewall.Report, activate bool, err error) {
	required := firewall.Uses(want, model.NFTables, model.Families[:]...)
	have, err := c.list(ctx)
	if err == nil {
		err = c.removeStock(ctx, &report, want.Removals)
	}
	if err != nil {
		c.Close()
		if required || ctx.Err() != nil {
			return firewall.Report{}, false, errors.Join(fmt.Errorf("list nftables: %w", err), context.Cause(ctx))
		}
		return firewall.Report{Unread: !Absent(err)}, false, nil
	}
	elements := wantedElements(&report, have.elements, want)
	rules := wantedRules(&report, have, want)
	if !required && len(elements) == 0 && len(report.Orphans)+len(report.OrphanGuards) == 0 {
		if have.exists {
			report.Note(model.Stale, "nftables table "+TableName)
			report.Rewired = targetsOf(have.elements)
			c.nft.DelTable(table)
		}
		return report, false, nil
	}
	if !have.whole() {
		report.Note(model.Missing, "nftables table "+TableName)
		report.Flushed = true
		if have.inactive {
			report.Rewired = targetsOf(elements)
		}
		if have.misshapen {
			c.nft.DelTable(table)
			have = listing{}
			rules = wantedRules(&report, have, want)
		}
		if err := c.completeTable(have); err != nil {
			return report, false, err
		}
	}
	change := changeOf(have.elements, elements)
	err = errors.Join(c.diffRules(&report, have, rules), c.queueElements(change))
	change.noteIn(&report)
	return report, have.inactive, err
}

// completeTable queues the table, maps and chains that have lacks.
func (c *Conn) completeTable(have listing) error {
	if !have.exists {
		c.nft.AddTable(table)
	}
	for _, m := range portMaps {
		if slices.Contains(have.maps, m) {
			continue
		}
		if err := c.nft.AddSet(m.set(), nil); err != nil {
			return err
		}
	}
	for _, chain := range chains {
		if _, exists := have.rules[chain.Name]; !exists || slices.Contains(have.dropping, chain.Name) {
			c.nft.AddChain(chain.Chain)
		}
	}
	return nil
}
