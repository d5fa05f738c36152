package policy

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/nft"
)

// realmCache has the stored policies in memory. Each use costs one system call, which shows that they still hold.
type realmCache struct {
	files Files

	mu   sync.Mutex
	view *realmView
	seen files.Listing
}

// realmView is never changed once it is made.
type realmView struct {
	byNetwork map[string]*parsedRealm
	// lost has the addresses of the containers that are under a policy which the ledger has lost.
	lost map[netip.Addr]bool
}

type parsedRealm struct {
	policy *spec.Policy
	named  tables.Named
}

func (c *realmCache) current() *realmView {
	const maxAge = 5 * time.Second // The directory's time misses a change of a spare copy, and a file damaged in place.
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.seen.Holds(maxAge) {
		c.seen = files.Listed(c.files.dir())
		c.view = c.read()
	}
	return c.view
}

func (c *realmCache) read() *realmView {
	view := &realmView{byNetwork: map[string]*parsedRealm{}, lost: map[netip.Addr]bool{}}
	part, _ := c.files.Read() // What cannot be read counts as lost.
	var known []string
	for _, d := range part.Realms {
		named, err := tables.NamedIn(d.File, d.Text)
		if err != nil {
			continue
		}
		known = append(known, named.Table.Name)
		for _, n := range d.Networks {
			view.byNetwork[n.Name] = &parsedRealm{named.Policy(), named}
		}
	}

	var conn nft.Conn
	defer conn.Close()
	present, _ := conn.Tables(context.Background(), tables.TablePrefix)
	if !slices.ContainsFunc(present, func(t nft.TableID) bool { return !slices.Contains(known, t.Name) }) {
		return view
	}
	labelled, _ := readLabelling()
	for _, l := range labelled.labels {
		for _, addr := range l.Addrs {
			view.lost[addr] = view.byNetwork[l.Network] == nil
		}
	}
	return view
}
