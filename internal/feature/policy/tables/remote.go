package tables

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

// This file adds to the inet table of a domain that has a cluster network. Each node judges
// its own end of a connection, so a remote container is only ever a peer: it is in a set for
// each selector of a "from" or "to" that matches it, and has its namespace noted.

const (
	// remote begins the name of each set and chain that is about other nodes.
	remote = "remote_"
	// setOutsiders holds the remote containers that are known to have no identity.
	setOutsiders = remote + "outsiders"
	// setNodes holds the peers' own addresses, to which a container's packets keep their source.
	setNodes = remote + "nodes"
	// setWithheld holds this node's containers that the others may take for another job.
	setWithheld = "withheld"
)

func isRemote(e nftables.Element) bool { return strings.HasPrefix(e.Set, remote) }

func (b *builder) remoteSets(f family) {
	if len(b.domain.Remote) == 0 {
		return
	}
	b.Set(f.Set(setNodes), f.AddrType())
	b.Set(f.Set(setWithheld), f.AddrType())
	for _, g := range b.peers {
		b.Set(f.Set(remote+g.set()), f.AddrType())
	}
	if b.IsolateNamespaces {
		b.Set(f.Set(setOutsiders), f.AddrType())
		for i := range namespaceHalves {
			b.Set(f.Set(remote+setInNamespace+strconv.Itoa(i)), f.AddrType(), nft.TypeClassID)
		}
	}
}

func (b *builder) clusterRanges(f family) (ranges []model.Span) {
	for _, c := range b.domain.Remote {
		ranges = append(ranges, c.Ranges...)
	}
	return slices.DeleteFunc(ranges, func(r model.Span) bool { return nftexpr.FamilyOf(r.Own.Addr()) != f })
}

// elsewhere matches an address of the range that is for another node. Containers may still
// run on a subnet that this one has had before.
func (b *builder) elsewhere(r model.Span, addr field) exprs {
	match := slices.Concat(addr.Inside(r.Whole), addr.Outside(r.Own))
	for _, subnet := range b.domain.Subnets {
		if subnet != r.Own && subnet.Overlaps(r.Whole) {
			match = append(match, addr.Outside(subnet)...)
		}
	}
	return match
}

// gateway matches the address that each node has itself in its subnet of the range.
func gateway(r model.Span, addr field) exprs {
	size := r.Whole.Addr().BitLen()
	mask, subnetBits := net.CIDRMask(r.Whole.Bits(), size), net.CIDRMask(r.Own.Bits(), size)
	for i := range mask {
		mask[i] |= ^subnetBits[i]
	}
	return exprs{
		addr.Load(1), &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: addr.Kind.Bytes, Mask: mask, Xor: make([]byte, len(mask))},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: model.GatewayOf(r.Whole).AsSlice()},
	}
}

// toRemote judges the egress of a screened packet, if it is for another node.
func (b *builder) toRemote(rule func(...exprs), f family) {
	ranges, deny := b.clusterRanges(f), nftexpr.GoTo(chainDeny+spec.Egress.String())
	if len(ranges) == 0 {
		return
	}
	name := f.Set(remote + "to")
	rule(f.Packet(), nftexpr.In(f.Set(setWithheld), f.Src()), nftexpr.In(f.Set(setNodes), f.Dst()), deny)
	for _, r := range ranges {
		// One of another network would arrive masqueraded, and pass for this host.
		rule(f.Packet(), b.elsewhere(r, f.Dst()), f.Src().Outside(r.Own), nftexpr.In(f.Set(setContainers), f.Src()), deny)
		rule(f.Packet(), b.elsewhere(r, f.Dst()), nftexpr.GoTo(name))
	}
	to := b.Chain(name)
	to(f.Packet(), nftexpr.In(f.Set(setWithheld), f.Src()), deny)
	to(f.Packet(), nftexpr.NotIn(f.Set(b.limited[spec.Egress].set()), f.Src()), nftexpr.Accept())
	b.grantsAmong(remote, to, f, spec.Egress, spec.JobPeer)
	b.grants(to, f, spec.Egress, spec.AnyPeer)
	to(deny)
}

// fromRemote judges the ingress of a screened packet, if it is from another node.
func (b *builder) fromRemote(rule func(...exprs), f family) {
	ranges, deny := b.clusterRanges(f), nftexpr.GoTo(chainDeny+spec.Ingress.String())
	if len(ranges) == 0 {
		return
	}
	fromJob, fromHost, isolate := f.Set(remote+"from_job"), f.Set(remote+"from_host"), f.Set(remote+chainIsolate)
	for _, r := range ranges {
		rule(f.Packet(), b.elsewhere(r, f.Src()), nftexpr.In(f.Set(setWithheld), f.Dst()), deny)
		rule(f.Packet(), b.elsewhere(r, f.Src()), gateway(r, f.Src()), nftexpr.In(f.Set(setIdentified), f.Dst()), nftexpr.GoTo(fromHost))
		rule(f.Packet(), b.elsewhere(r, f.Src()), nftexpr.In(f.Set(setIdentified), f.Dst()), nftexpr.GoTo(fromJob))
	}
	admit := func(rule func(...exprs), kinds ...spec.PeerKind) {
		rule(f.Packet(), nftexpr.NotIn(f.Set(b.limited[spec.Ingress].set()), f.Dst()), nftexpr.Accept())
		for _, kind := range kinds {
			b.grants(rule, f, spec.Ingress, kind)
		}
		rule(deny)
	}
	admit(b.Chain(fromHost), spec.HostPeer, spec.AnyPeer, spec.CIDRPeer)

	job := b.Chain(fromJob)
	b.grantsAmong(remote, job, f, spec.Ingress, spec.JobPeer)
	if b.IsolateNamespaces {
		// An address that is not known is in no namespace, and so is refused.
		job(f.Packet(), nftexpr.NotIn(f.Set(setOutsiders), f.Src()), nftexpr.Jump(isolate))
		b.sameNamespace(b.Chain(isolate), f, f.Dst(), remote+setInNamespace, f.Src())
	}
	admit(job, spec.AnyPeer)
}

// remoteElements returns all that the inet table holds of other nodes.
func remoteElements(x index, domain model.Domain) (elements []nftables.Element) {
	// entry is a set, and what follows the address in its key.
	type entry struct {
		set  string
		rest []byte
	}
	add := func(addr netip.Addr, e entry) {
		if slices.Contains(domain.Families, model.FamilyOf(addr)) {
			elements = append(elements, nftables.Element{Set: nftexpr.FamilyOf(addr).Set(e.set), Key: nftexpr.Key(addr.AsSlice(), e.rest)})
		}
	}
	var nodes []netip.Addr
	byJob := map[model.Job][]entry{}
	for _, cluster := range domain.Remote {
		nodes = append(nodes, cluster.Nodes...)
		for _, c := range cluster.Containers {
			entries, known := byJob[c.Job]
			if !known {
				_, sets := x.setsOf(c.Job)
				for _, set := range sets {
					entries = append(entries, entry{set: remote + set})
				}
				if x.isolates && !c.Job.Identified() {
					entries = append(entries, entry{set: setOutsiders})
				} else if x.isolates {
					for i, half := range namespaceHash(c.Job) {
						entries = append(entries, entry{remote + setInNamespace + strconv.Itoa(i), half})
					}
				}
				byJob[c.Job] = entries
			}
			for _, addr := range c.Addrs {
				for _, e := range entries {
					add(addr, e)
				}
			}
		}
	}
	slices.SortFunc(nodes, netip.Addr.Compare)
	for _, addr := range slices.Compact(nodes) {
		add(addr, entry{set: setNodes})
	}
	return elements
}

// noteRemote returns the difference without the elements of other nodes.
func (r *Report) noteRemote(d nftables.Difference, domain model.Domain) nftables.Difference {
	stale, missing := slices.ContainsFunc(d.Stale, isRemote), slices.ContainsFunc(d.Missing, isRemote)
	if !stale && !missing {
		return d
	}
	if r.Outdated = r.Outdated || stale; !d.Rewritten() {
		kind := model.Missing
		if stale {
			kind = model.Stale
		}
		r.note(kind, "policy set elements for other nodes, under "+domain.File)
	}
	d.Stale, d.Missing = slices.DeleteFunc(slices.Clone(d.Stale), isRemote), slices.DeleteFunc(slices.Clone(d.Missing), isRemote)
	return d
}

// withoutRemote takes from a table whose domain is lost what it holds of other nodes,
// since nothing would keep that true.
func (r *Report) withoutRemote(name string, have found) nftables.Difference {
	stale := slices.DeleteFunc(slices.Clone(have.inet.Elements), func(e nftables.Element) bool {
		return !isRemote(e) || strings.HasPrefix(e.Set, setNodes)
	})
	if len(stale) > 0 {
		r.note(model.Stale, "policy set elements for other nodes, in "+name)
	}
	return nftables.ElementChange(&nft.Table{Name: name, Family: nft.TableFamilyINet}, stale, nil)
}

// UpdateRemote is Update for the containers of other nodes. lost are the addresses that
// may now do less than before.
func (s *Syncer) UpdateRemote(ctx context.Context, before, after []model.Domain) (commits uint32, lost map[netip.Addr]bool, err error) {
	var differences []nftables.Difference
	lost = map[netip.Addr]bool{}
	for i, domain := range after {
		x := readIndex(domain.Index)
		d := nftables.ElementChange(tableOf(domain.File, nft.TableFamilyINet), remoteElements(x, before[i]), remoteElements(x, domain))
		differences = append(differences, d)
		for _, e := range d.Stale {
			size := net.IPv4len // the address comes first, and at most a word follows it
			if len(e.Key) >= net.IPv6len {
				size = net.IPv6len
			}
			addr, _ := netip.AddrFromSlice([]byte(e.Key[:size]))
			lost[addr] = true
		}
	}
	commits, err = s.Conn.Mend(ctx, differences...)
	return commits, lost, err
}
