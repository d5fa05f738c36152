package admin

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// View is one domain's running containers, under its policy or under a draft.
type View struct {
	*spec.Evaluator
	inForce  *spec.Policy
	snapshot desired.Snapshot
}

// Open returns the domain of a network, or the host's only one if network is empty. draft
// names a file to put in the place of its policy, or is empty. A draft can also be tried
// on networks that are under no policy yet.
func Open(h *reconcile.Host, network, draft string) (v View, err error) {
	contents, err := h.Contents()
	if err != nil {
		return v, err
	}
	v.snapshot, v.inForce = contents.Snapshot, &spec.Policy{}
	s := h.WithRemote(contents.Snapshot)
	s.Domains = slices.DeleteFunc(slices.Clone(s.Domains), func(d model.StoredDomain) bool {
		return len(d.Networks) == 0 || (network != "" && d.Network(network) == nil)
	})
	switch {
	case network != "" && s.Network(network) == nil:
		return v, inputf("--network: no container has been on a network %q; `list` shows those in use", network)
	case len(s.Domains) > 1:
		return v, inputf("this host has %d policy files in force; choose one with --network", len(s.Domains))
	case len(s.Domains) == 1:
		if v.inForce, err = spec.Parse(s.Domains[0].Text); err != nil {
			return v, err
		}
	case draft == "":
		return v, inputf("no policy is in force; set \"policyFile\" and run `policy apply`, or try a file with --file")
	default:
		s.Domains = []model.StoredDomain{{}}
		for _, n := range s.Networks {
			if n.Name == cmp.Or(network, n.Name) {
				s.Domains[0].Networks = append(s.Domains[0].Networks, model.DomainNetwork{Name: n.Name})
			}
		}
	}
	if draft != "" {
		s.Domains[0].File = draft
		if s.Domains[0].Text, _, err = h.ReadPolicy(draft); err != nil {
			return v, InputError{err}
		}
	}
	v.Evaluator, err = h.PolicyDomain(s.Scopes()[0])
	return v, err
}

// Answer is the verdict on one connection.
type Answer struct {
	From    string `json:"from"`
	To      string `json:"to"`
	Port    string `json:"port"`
	Allowed bool   `json:"allowed"`
	// Egress and Ingress say why each end agrees, or does not.
	Egress  string `json:"egress"`
	Ingress string `json:"ingress"`
}

// end is an endpoint that the operator has named. addr is set if it was by its address.
type end struct {
	spec.Party
	addr netip.Addr
}

// Explain judges a connection. A name may stand for several task groups, and a port for
// two protocols, so there can be several answers.
func (v View) Explain(from, to, port string) (answers []Answer, err error) {
	clients, err := v.resolve(from)
	if err != nil {
		return nil, err
	}
	servers, err := v.resolve(to)
	if err != nil {
		return nil, err
	}
	ports, err := spec.ParsePorts(port)
	if port == spec.ICMP.String() {
		ports, err = spec.Ports{{First: spec.PortOf(spec.ICMP, 0), Last: spec.PortOf(spec.ICMP, 0)}}, nil
	}
	if err != nil || ports[0].First != ports[0].Last {
		return nil, inputf("%.60q is not one port; write it like 5432/tcp, 53 or icmp", port)
	}
	for _, client := range clients {
		for _, server := range servers {
			for _, r := range ports {
				server, port := v.throughMapping(server, r.First)
				verdict := spec.Judge(client.Party, server.Party, port)
				if client.addr.IsValid() && server.addr.IsValid() {
					verdict = v.Judge(client.addr, server.addr, port)
				}
				answers = append(answers, Answer{
					client.String(), server.String(), port.String(), verdict.Allowed(), verdict[0].Explain(v.Text), verdict[1].Explain(v.Text),
				})
			}
		}
	}
	return answers, nil
}

// throughMapping returns where a connection to a port of the host really ends.
func (v View) throughMapping(server end, port spec.Port) (end, spec.Port) {
	if server.Kind != spec.Host {
		return server, port
	}
	forwards := firewall.Resolve(desired.Of(v.snapshot).Rules.PortSets)
	asked := netip.AddrPortFrom(cmp.Or(server.addr, netip.IPv4Unspecified()), port.Number())
	if forward, mapped := forwards.Lookup(firewall.Socket{Protocol: uint8(port.Protocol()), AddrPort: asked}); mapped {
		return end{v.At(forward.To.Addr()), forward.To.Addr()}, spec.PortOf(port.Protocol(), forward.To.Port())
	}
	return server, port
}

// resolve reads "host", an address, the start of a container's ID, or NAMESPACE/JOB with
// or without /GROUP. Such a job need not be running.
func (v View) resolve(name string) (ends []end, err error) {
	if addr, err := netip.ParseAddr(name); err == nil {
		if addr = addr.Unmap(); v.Vacant(addr) {
			return nil, inputf("no running container has %s, so only the host can reach it; name a job instead, as NAMESPACE/JOB", addr)
		}
		return []end{{v.At(addr), addr}}, nil
	}
	if name == "host" {
		return []end{{Party: spec.Party{Endpoint: spec.Endpoint{Kind: spec.Host}}}}, nil
	}
	namespace, rest, isJob := strings.Cut(name, "/")
	if !isJob {
		for _, m := range v.Members {
			if name != "" && strings.HasPrefix(m.ContainerID, name) {
				if ends = append(ends, end{v.At(m.Addrs[0]), m.Addrs[0]}); m.ContainerID == name {
					return ends[len(ends)-1:], nil
				}
			}
		}
		if len(ends) != 1 {
			return nil, inputf("%d running containers have an ID that starts with %.60q; give NAMESPACE/JOB, an address, an allocation's ID or host", len(ends), name)
		}
		return ends, nil
	}
	var jobs []model.Job
	for _, job := range v.Jobs() {
		named := slices.Contains([]string{job.ID, job.ID + "/" + job.Group, job.Root().ID, job.Root().ID + "/" + job.Group}, rest)
		if job.Alloc = ""; job.Namespace == namespace && named && !slices.Contains(jobs, job) {
			jobs = append(jobs, job)
		}
	}
	if jobs == nil {
		job := model.Job{Namespace: namespace, ID: rest}
		if cut := strings.LastIndex(rest, "/"); cut >= 0 && !strings.HasPrefix(rest[cut:], "/periodic-") && !strings.HasPrefix(rest[cut:], "/dispatch-") {
			job.ID, job.Group = rest[:cut], rest[cut+1:]
		}
		if jobs = []model.Job{job}; !job.Identified() {
			return nil, inputf("%.60q lacks a namespace or a job; write it like prod/db", name)
		}
	}
	for _, job := range jobs {
		ends = append(ends, end{Party: v.Party(spec.Endpoint{Kind: spec.Container, Job: job})})
	}
	slices.SortFunc(ends, func(a, b end) int { return strings.Compare(a.String(), b.String()) })
	return ends, nil
}
