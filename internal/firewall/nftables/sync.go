package nftables

import (
	"context"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/model"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/firewall"
)

// TableName is our table, in the inet family.
const TableName = "nomad_cni"

var table = &nft.Table{Name: TableName, Family: nft.TableFamilyINet}

// Diff implements firewall.Syncer.
func (c *Conn) Diff(_ context.Context, want model.Rules) (firewall.Report, error) {
	defer c.Close() // drops whatever was queued
	report, err := c.diff(want)
	if Absent(err) && !firewall.Uses(want, model.NFTables, model.Families[:]...) {
		return report, nil
	}
	return report, err
}

// Apply implements firewall.Syncer.
func (c *Conn) Apply(_ context.Context, want model.Rules) (firewall.Report, error) {
	report, err := c.diff(want)
	if err == nil {
		return report, c.commit()
	}
	c.Close()
	if Absent(err) && !firewall.Uses(want, model.NFTables, model.Families[:]...) {
		return report, nil
	}
	return report, err
}

// diff queues the transaction that would end the difference.
func (c *Conn) diff(want model.Rules) (report firewall.Report, err error) {
	if err := c.open(); err != nil {
		return report, err
	}
	have, err := c.list()
	if err != nil {
		return report, fmt.Errorf("list nftables: %w", err)
	}
	if err := c.removeStock(&report, have.foreign, want.Removals); err != nil {
		return report, err
	}
	elements := elementsOf(firewall.Resolve(want.PortSets))
	for socket, to := range have.elements {
		if _, claimed := elements[socket]; !claimed && report.KeepOrphan(want, model.NFTables, hostPrefix(to.Addr())) {
			elements[socket] = to
		}
	}
	needed := len(elements) > 0 || slices.ContainsFunc(want.Chains, func(b model.SharedChains) bool { return b.Backend == model.NFTables })
	switch {
	case !needed && have.exists && !have.servesOrphans(&report, want):
		report.Note(model.Stale, "nftables table "+TableName)
		report.Rewired = targetsOf(have.elements)
		c.nft.DelTable(table)
		return report, nil
	case !needed:
		return report, nil
	case !have.whole:
		report.Note(model.Missing, "nftables table "+TableName)
		report.Flushed = true
		have = listing{}
		if err := c.createTable(); err != nil {
			return report, err
		}
	}
	if err := c.diffRules(&report, have, want); err != nil {
		return report, err
	}
	return report, c.diffElements(&report, have.elements, elements)
}

// createTable queues an empty table in place of whatever has its name.
func (c *Conn) createTable() error {
	c.nft.AddTable(table)
	c.nft.DelTable(table)
	c.nft.AddTable(table)
	for _, m := range portMaps {
		if err := c.nft.AddSet(m.set(), nil); err != nil {
			return err
		}
	}
	for _, chain := range chains {
		c.nft.AddChain(chain.Chain)
	}
	return nil
}

// Update implements firewall.Syncer.
func (c *Conn) Update(_ context.Context, before, after []model.PortSet) (commits uint32, err error) {
	if err := c.open(); err != nil {
		return 0, err
	}
	var report firewall.Report
	if err := c.diffElements(&report, elementsOf(firewall.Resolve(before)), elementsOf(firewall.Resolve(after))); err != nil {
		c.Close()
		return 0, err
	}
	return uint32(min(1, len(report.Drift))), c.commit()
}
