package policy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Gatekeeper is the policy's say in the agent's resolver. It decides which names a container may look up,
// and lets it connect to the answers. It never takes the host lock, so no query waits for a repair.
type Gatekeeper struct {
	store   ledger.Store
	realms  realmCache
	clients clientCache

	// writing guards conn, which stays open because closing it waits for the kernel.
	writing sync.Mutex
	conn    nft.Conn
}

var _ model.LookupJudge = (*Gatekeeper)(nil)

// NewGatekeeper returns one that has read nothing yet.
func NewGatekeeper(store ledger.Store) *Gatekeeper {
	g := &Gatekeeper{store: store}
	g.realms.files = FilesIn(store)
	g.clients.index.Store = store
	return g
}

// MayLookUp implements model.LookupJudge.
func (g *Gatekeeper) MayLookUp(addr, at netip.Addr, name string) bool {
	if addr == at { // The host asks from the address that it asks at.
		return true
	}
	realms := g.realms.current()
	c, realm := g.find(realms, addr)
	if realm == nil {
		return !realms.lost[addr]
	}
	party := c.partyUnder(realm.policy)
	allowed := party.enforced.MayLookUp(name)
	if allowed && party.onTrial.MayLookUp(name) {
		return true
	}
	if isPlain(name) {
		c.mu.Lock()
		c.openLog(g.store).Refuse(name)
		c.mu.Unlock()
	}
	return allowed || realm.policy.Audit
}

// isPlain reports whether a name has no escapes, and so is one word that a domain can match.
func isPlain(name string) bool { return name != "" && !strings.Contains(name, `\`) }

// find returns the container that has an address, and its realm. That is nil if it is under no policy.
func (g *Gatekeeper) find(realms *realmView, addr netip.Addr) (*client, *parsedRealm) {
	if len(realms.byNetwork) == 0 {
		return nil, nil
	}
	c := g.clients.at(addr)
	if c == nil {
		return nil, nil
	}
	return c, realms.byNetwork[c.Network]
}

// Resolved implements model.LookupJudge.
func (g *Gatekeeper) Resolved(ctx context.Context, addr netip.Addr, name string, addrs []netip.Addr, ttl time.Duration) error {
	c, realm := g.find(g.realms.current(), addr)
	if realm == nil || !isPlain(name) {
		return nil
	}
	answer := lookups.Answer{Name: name, Addrs: addrs, TTL: ttl}
	party := c.partyUnder(realm.policy).onTrial
	if party.Lists(name) && c.isNew(g.store, answer) {
		if err := c.commits.Wait(ctx); err != nil {
			return fmt.Errorf("%s is given new addresses too fast: %w", addr, err)
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	log := c.openLog(g.store)
	if !log.Intact() {
		log.Rewrite()
		c.writtenFor = nil
	}
	changed := log.Add(answer, lookups.Worth{Listed: party.Lists, Connected: c.connected})

	// A set is missing from when a new policy is stored until its tables are written, and after a flush.
	const patience, pause = 2 * time.Second, 20 * time.Millisecond
	for giveUp := time.Now().Add(patience); ; time.Sleep(pause) {
		err := g.admit(ctx, c, changed)
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.ENOENT) || time.Now().After(giveUp) {
			return fmt.Errorf("let %s connect to %s: %w", addr, name, err)
		}
	}
}

// admit writes the elements of the lookups that have changed, for the policy as it is stored now. It writes
// all of the client's unless the kernel is known to have the others.
func (g *Gatekeeper) admit(ctx context.Context, c *client, changed []spec.Lookup) error {
	realm := g.realms.current().byNetwork[c.Network]
	if realm == nil {
		return nil
	}
	m := c.Member
	m.Lookups = changed
	if c.writtenFor != realm.policy {
		m.Lookups = slices.Concat(changed, c.log.All())
	}
	c.writtenFor = nil
	if err := g.write(ctx, realm.named, m); err != nil {
		return err
	}
	c.writtenFor = realm.policy
	return nil
}

func (g *Gatekeeper) write(ctx context.Context, named tables.Named, m spec.Member) error {
	elements := named.Elements(m)
	if len(elements) == 0 {
		return nil
	}
	g.writing.Lock()
	defer g.writing.Unlock()
	// A query that is given up must not interrupt the socket, which all share.
	return writeTimed(context.WithoutCancel(ctx), g.store, &g.conn, named.Table, elements)
}

// connected returns the addresses with which the container has connections.
func (c *client) connected() map[netip.Addr]bool {
	servers := map[netip.Addr]bool{}
	connections, _ := conntrack.ListWithEnd(c.Addrs) // After an error, age alone decides.
	for _, connection := range connections {
		if from, to := ends(connection); connection.Replied && slices.Contains(c.Addrs, from) {
			servers[to] = true
		}
	}
	return servers
}
