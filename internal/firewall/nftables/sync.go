package nftables

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/model"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/firewall"
)

// TableName is our table, in the inet family.
const TableName = "nomad_cni"

var table = &nft.Table{Name: TableName, Family: nft.TableFamilyINet}

// Sync makes our table match want, and removes it once nothing needs it. It
// also removes what stock plugins wrote in nftables for departed containers.
func (c *Conn) Sync(want model.Rules, mode firewall.Mode) (firewall.Report, error) {
	report, err := c.diff(want)
	if err != nil || mode == firewall.DryRun {
		c.Close() // drops whatever was queued
		return report, err
	}
	return report, c.commit()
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
		if _, claimed := elements[socket]; !claimed && firewall.Keeps(want, hostPrefix(to.Addr())) {
			elements[socket] = to
		}
	}
	needed := len(elements) > 0 || slices.ContainsFunc(want.Chains, func(b model.SharedChains) bool { return b.Backend == model.NFTables })
	switch {
	case !needed && have.exists && !have.servesOrphans(want):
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

// Move changes the mappings from before to after without looking at the kernel,
// and reports whether that took a transaction. The caller must know that the
// table is in sync, and that no other publication has these ports.
func (c *Conn) Move(before, after []model.PortSet) (committed bool, err error) {
	if err := c.open(); err != nil {
		return false, err
	}
	var report firewall.Report
	if err := c.diffElements(&report, elementsOf(firewall.Resolve(before)), elementsOf(firewall.Resolve(after))); err != nil {
		c.Close()
		return false, err
	}
	return len(report.Changes) > 0, c.commit()
}
