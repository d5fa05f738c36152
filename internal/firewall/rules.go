package firewall

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Stage is the place in the packet path where a rule acts.
type Stage int

const (
	// Arrival is prerouting, before any address translation.
	Arrival Stage = iota
	// Guard is forwarding, before any filter chain can accept the packet.
	Guard
	// Admit is the FORWARD chain of the iptables filter table. No other table
	// can undo a drop there, so these rules go to iptables on both backends.
	Admit
	// SourceNAT is postrouting.
	SourceNAT
	// Exempt is just before mapped ports are translated.
	Exempt
)

// Conn is a condition on a packet's connection.
type Conn int

// The conditions.
const (
	AnyConn Conn = iota
	// Mapped is either direction of a connection to a mapped port.
	Mapped
	// MappedInbound is the client's direction of such a connection.
	MappedInbound
	// Solicited is Mapped, or part of an existing connection.
	Solicited
	// Unanswered is a packet that is no part of an existing connection.
	Unanswered
	Invalid
	// MappedLoopback is MappedInbound, from a client that asked for 127.0.0.0/8.
	MappedLoopback
)

// Action is what a rule does.
type Action int

// The actions.
const (
	Accept Action = iota
	Drop
	Return
	Masquerade
	ClampMSS
	SetMark
)

// Mark asks for masquerading. It is the stock plugin's default bit.
const Mark uint32 = 1 << portmap.DefaultMarkBit

// Match is a condition on one value. Its zero value matches everything.
type Match[T comparable] struct {
	Value T
	Not   bool
}

// Set reports whether m is a condition at all.
func (m Match[T]) Set() bool {
	var zero T
	return m.Value != zero
}

func is[T comparable](v T) Match[T]  { return Match[T]{Value: v} }
func not[T comparable](v T) Match[T] { return Match[T]{Value: v, Not: true} }

// Rule is one rule of a network, in terms that both backends can express.
type Rule struct {
	Stage Stage
	// Subnet is the subnet that the rule serves.
	Subnet   netip.Prefix
	Purpose  string
	Src, Dst Match[netip.Prefix]
	// In and Out are model.LinkPatterns.
	In, Out Match[string]
	Conn    Conn
	// FromHost matches a source address of the host's own.
	FromHost bool
	Marked   bool
	Action   Action
	// OtherMark takes the place of Mark, unless it is 0.
	OtherMark uint32
	// Protocol and Port match the destination port, unless they are zero.
	Protocol portmap.Protocol
	Port     uint16
}

// Mark returns the bit that the rule sets or tests.
func (r Rule) Mark() uint32 { return cmp.Or(r.OtherMark, Mark) }

// Identity is text that differs between any two rules. Running containers' rules carry
// its checksum, so a new field must add nothing to it while it is zero.
func (r Rule) Identity() string {
	text := fmt.Sprintf("{%v %v %v %v %v %v %v %v %v %v %v}", r.Stage, r.Subnet, r.Purpose, r.Src, r.Dst, r.In, r.Out, r.Conn, r.FromHost, r.Marked, r.Action)
	if r.OtherMark != 0 {
		text += fmt.Sprint(r.OtherMark)
	}
	if r.Port != 0 {
		text += fmt.Sprint(r.Protocol, r.Port)
	}
	return text
}

// Comment identifies the rule to a reader, and its subnet to a later Sync.
func (r Rule) Comment() string { return r.Subnet.String() + " " + r.Purpose }

// Rules returns the rules that backend holds, in order within each stage.
func Rules(s model.Rules, backend model.Backend) []Rule {
	var all, policy, last []Rule
	for _, guard := range s.Guards {
		if guard.Backend == backend {
			all = append(all, guardRules(guard.Link)...)
		}
	}
	for _, exemption := range s.Exemptions {
		if exemption.Backend == backend {
			all = append(all, exemptionRule(exemption))
		}
	}
	everyLink := slices.Contains(s.Guards, model.Guard{Backend: backend, Link: model.EveryLink})
	for _, wanted := range s.Subnets {
		subnet := subnet(wanted)
		if backend == model.IPTables {
			all = append(all, subnet.own(Admit, append(subnet.admitRules(), subnet.clusterRules()...))...)
		}
		if subnet.Backend != backend {
			continue
		}
		// A rule that returns ends the chain for the other subnets too. So the policies
		// follow the rest, and the exceptions of noMasquerade follow those.
		masquerade := &all
		if len(subnet.NoMasquerade) > 0 {
			masquerade = &last
		}
		if slices.Contains(s.Sealed, model.FamilyOf(subnet.Prefix.Addr())) {
			all = append(all, subnet.own(Guard, subnet.sealRules())...)
		}
		if !everyLink {
			all = append(all, subnet.own(Guard, subnet.loopbackRules())...)
		}
		all = append(all, subnet.own(Guard, subnet.mssRules())...)
		*masquerade = append(*masquerade, subnet.own(Guard, subnet.invalidRules())...)
		all = append(all, subnet.own(Guard, subnet.markRules())...)
		all = append(all, subnet.own(SourceNAT, subnet.mappedRules())...)
		*masquerade = append(*masquerade, subnet.own(SourceNAT, subnet.outboundRules())...)
		policy = append(policy, subnet.own(Guard, subnet.accessRules(policyPartners(s, wanted)))...)
	}
	var rules []Rule
	seen := map[Rule]bool{}
	for _, rule := range slices.Concat(all, policy, last) {
		if !seen[rule] {
			seen[rule] = true
			rules = append(rules, rule)
		}
	}
	return rules
}

// ExemptionPurpose ends the comment of every rule that keeps clients from mapped ports.
const ExemptionPurpose = "leaves this address to the host"

// exemptionRule belongs to the container's address, so it stays for as long as the
// container's ports do if its record is lost.
func exemptionRule(e model.Exemption) Rule {
	return Rule{
		Stage: Exempt, Subnet: model.HostPrefix(e.Container), Purpose: ExemptionPurpose,
		Dst: is(model.HostPrefix(e.At.Addr())), Protocol: e.Protocol, Port: e.At.Port(), Action: Return,
	}
}

// subnet builds the rules of a model.Subnet.
type subnet model.Subnet

func (s subnet) own(stage Stage, rules []Rule) []Rule {
	for i := range rules {
		if rules[i].Stage, rules[i].Subnet = stage, s.Prefix; s.Part {
			rules[i].Subnet = s.Peers
		}
	}
	return rules
}

func (s subnet) to(purpose string, conn Conn, action Action) Rule {
	return Rule{Purpose: purpose, Dst: is(s.Prefix), Out: is(s.Link), Conn: conn, Action: action}
}

func (s subnet) from(purpose string, conn Conn, action Action) Rule {
	return Rule{Purpose: purpose, Src: is(s.Prefix), In: is(s.Link), Conn: conn, Action: action}
}

// outside narrows r to packets that do not come from the subnet. The link is
// the better witness, since a source address can be forged.
func (s subnet) outside(r Rule) Rule {
	if s.Link != "" {
		r.In = not(s.Link)
	} else if s.Part {
		r.Src = not(s.Peers)
	} else {
		r.Src = not(s.Prefix)
	}
	return r
}

func (s subnet) admitRules() []Rule {
	switch {
	case s.Part:
		return s.directRules()
	case !s.Outbound:
		return []Rule{s.from("mapped ports", Mapped, Accept), s.to("mapped ports", Mapped, Accept)}
	case s.Ingress == model.IngressOpen && !s.Private:
		return []Rule{s.from("outbound", AnyConn, Accept), s.to("ingress open", AnyConn, Accept)}
	}
	return append([]Rule{s.from("outbound", AnyConn, Accept), s.to("replies and mapped ports", Solicited, Accept)}, s.directRules()...)
}

// directRules admit the clients that may connect straight to a container.
func (s subnet) directRules() []Rule {
	if s.Ingress != model.IngressOpen {
		return nil
	}
	if !s.Private {
		return []Rule{s.to("ingress open", AnyConn, Accept)}
	}
	rules := s.fromUnmasqueraded(Accept)
	if !s.Routed { // the bridge may hold other machines, which have no rule of their own
		bridged := s.to("from the same bridge", AnyConn, Accept)
		bridged.In = is(s.Link)
		rules = append(rules, bridged)
	}
	return rules
}

// fromUnmasqueraded returns a rule for each network that sees the containers' own
// addresses, and so must have a route to them.
func (s subnet) fromUnmasqueraded(action Action) (rules []Rule) {
	for _, source := range s.NoMasquerade {
		rule := s.to("from noMasquerade", AnyConn, action)
		rule.Src = is(source)
		rules = append(rules, rule)
	}
	return rules
}

// clusterRules admit the other nodes' containers, and their hosts, as if they were on the
// bridge. The network's own table has dropped any forged source in the range.
func (s subnet) clusterRules() []Rule {
	if s.Part || !s.Cluster.IsValid() {
		return nil
	}
	out := s.from("to the cluster", AnyConn, Accept)
	if out.Dst = is(s.Cluster); s.Outbound {
		return []Rule{s.fromCluster(Accept)}
	}
	return []Rule{s.fromCluster(Accept), out}
}

func (s subnet) fromCluster(action Action) Rule {
	rule := s.to("from the cluster", AnyConn, action)
	rule.Src = is(s.Cluster)
	return rule
}

// neighbours returns the destinations that always see a container's own address.
func (s subnet) neighbours() netip.Prefix { return cmp.Or(s.Cluster, s.Peers, s.Prefix) }

// loopbackRules close a port that is mapped on 127.0.0.1 to clients on other links than
// the guarded ones. DNAT comes before the kernel's own check of that address, and the
// host's own clients are never forwarded.
func (s subnet) loopbackRules() []Rule {
	if s.Part || !s.Prefix.Addr().Is4() {
		return nil
	}
	return []Rule{s.to("localhost ports stay on this host", MappedLoopback, Drop)}
}

// sealRules stand in for the operator's lost rules, which may have closed anything.
func (s subnet) sealRules() []Rule {
	const purpose = "closed until the admin chain is whole"
	if s.Part {
		return nil
	}
	conn := Mapped
	if s.Routed || s.Outbound {
		conn = AnyConn
	}
	return []Rule{s.from(purpose, conn, Drop), s.to(purpose, conn, Drop)}
}

func (s subnet) mssRules() []Rule {
	if s.Part && s.Routed {
		return nil // those of the whole subnet do
	}
	conn := Mapped
	if s.Routed {
		conn = AnyConn
	}
	return []Rule{s.from("MSS fits the route", conn, ClampMSS), s.to("MSS fits the route", conn, ClampMSS)}
}

// invalidRules drop what NAT would pass over, and so let out with the private source.
// Where there is no NAT, such a packet may be half of a connection whose other half
// takes another way.
func (s subnet) invalidRules() []Rule {
	drop := s.from("invalid packets", Invalid, Drop)
	drop.Out = not(s.Link)
	switch {
	case !s.Routed && s.Indirect && s.Link != "":
		return []Rule{drop}
	case !s.Routed || !s.Masquerade:
		return nil
	case s.Link == "" || s.Cluster.IsValid():
		drop.Dst = not(s.neighbours())
	}
	return append(s.exceptions(s.from("noMasquerade", Invalid, Return)), drop)
}

// exceptions returns r for each destination that is not masqueraded.
func (s subnet) exceptions(r Rule) (rules []Rule) {
	for _, destination := range s.NoMasquerade {
		r.Dst = is(destination)
		rules = append(rules, r)
	}
	return rules
}

func (s subnet) markRules() []Rule {
	if s.KeepSourceOn == "" {
		return nil
	}
	mark := s.to("replies would bypass the host", MappedInbound, SetMark)
	mark.In, mark.OtherMark = not(s.KeepSourceOn), s.Mark
	return []Rule{mark}
}

// policyPartners returns the subnets of the other networks that are under the same policy
// file as own. The operator has made them one domain, in which the policy decides.
func policyPartners(all model.Rules, own model.Subnet) (partners []model.Subnet) {
	addr := own.Prefix.Addr()
	at := slices.IndexFunc(all.Policies, func(scope model.Scope) bool { return scope.Covers(addr) })
	if at < 0 {
		return nil
	}
	for _, other := range all.Subnets {
		inDomain := other.Routed && !other.Part && all.Policies[at].Covers(other.Prefix.Addr())
		if inDomain && other.Prefix.Addr().Is4() == addr.Is4() && !other.Prefix.Contains(addr) {
			partners = append(partners, other)
		}
	}
	return partners
}

// accessRules drop the clients that may not connect. partners are those of its policy.
func (s subnet) accessRules(partners []model.Subnet) []Rule {
	limits := slices.Concat(s.allowFromRules(), s.ingressRules(partners))
	if len(limits) == 0 || !s.Cluster.IsValid() {
		return limits
	}
	return append([]Rule{s.fromCluster(Return)}, limits...)
}

// ingressRules keep routed hosts from the ports that are not mapped. A subnet that is cut
// into parts is published as a whole, but private part by part.
//
// Mapped ports get a rule of their own, since `nft list ruleset` loses the negation of
// "DNAT" in an iptables rule. A saved copy would then drop just their clients.
func (s subnet) ingressRules(partners []model.Subnet) []Rule {
	published := s.Ingress == model.IngressPublished && !s.Part
	if !s.Private && !published {
		return nil
	}
	rules := []Rule{s.to("mapped ports", Mapped, Return)}
	if s.Private {
		rules = slices.Concat(rules, s.fromUnmasqueraded(Return), s.fromPartners(partners))
	}
	drop := s.to("ingress published", Unanswered, Drop)
	if s.Link == "" { // on ptp a neighbour is known by its address, which only counts on a veth
		forged := drop
		forged.In = not(string(model.PTPLinks))
		rules = append(rules, forged)
	}
	for _, sibling := range s.Siblings {
		neighbour := s.to("from the same network", AnyConn, Return)
		neighbour.Src = is(sibling)
		rules = append(rules, neighbour)
	}
	return append(rules, s.outside(drop))
}

func (s subnet) fromPartners(partners []model.Subnet) (rules []Rule) {
	for _, partner := range partners {
		rule := s.to("left to the policy", AnyConn, Return)
		rule.Src, rule.In = is(partner.Prefix), is(cmp.Or(partner.Link, string(model.PTPLinks)))
		rules = append(rules, rule)
	}
	return rules
}

func (s subnet) allowFromRules() (rules []Rule) {
	if s.Part || len(s.AllowFrom) == 0 {
		return nil
	}
	for _, source := range s.AllowFrom {
		if model.FamilyOf(source.Addr()) != model.FamilyOf(s.Prefix.Addr()) {
			continue
		}
		allow := s.to("allowFrom", MappedInbound, Return)
		if source.Bits() > 0 {
			allow.Src = is(source)
		}
		rules = append(rules, allow)
	}
	refuse := s.to("not in allowFrom", MappedInbound, Drop)
	if s.Routed {
		refuse = s.outside(refuse) // neighbours can connect directly anyway
	}
	return append(rules, refuse)
}

// mappedRules masquerade the clients of mapped ports that need it.
func (s subnet) mappedRules() []Rule {
	var rules []Rule
	mapped := func(purpose string, narrow func(*Rule)) {
		rule := s.to(purpose, MappedInbound, Masquerade)
		narrow(&rule)
		rules = append(rules, rule)
	}
	switch {
	case s.KeepSourceOn != "":
		mapped("replies would bypass the host", func(r *Rule) { r.Marked, r.OtherMark = true, s.Mark })
		// These two pass the output hook, and so miss the mark.
		mapped("the host's own clients", func(r *Rule) { r.FromHost = true })
		mapped("hairpin", func(r *Rule) { r.Src = is(cmp.Or(s.Peers, s.Prefix)) })
	case s.Indirect:
		mapped("replies would bypass the host", func(*Rule) {})
	case s.Backend == model.IPTables && !s.Unmarked:
		// Each container's own chain marks what CNI-HOSTPORT-MASQ masquerades.
	case s.SNAT == portmap.SNATAll:
		mapped("masqAll", func(*Rule) {})
	case s.SNAT == portmap.SNATHairpin:
		// No link: a packet that is bridged back has none in postrouting.
		mapped("hairpin", func(r *Rule) { r.Src, r.Out = is(cmp.Or(s.Peers, s.Prefix)), Match[string]{} })
		if s.Prefix.Addr().Is4() {
			mapped("localhost", func(r *Rule) { r.Src = is(model.Loopback) })
		}
	}
	for _, clients := range s.Bypass {
		mapped("replies would bypass the host", func(r *Rule) { r.Src = is(clients) })
	}
	return rules
}

func (s subnet) outboundRules() []Rule {
	if !s.Masquerade {
		return nil
	}
	group := model.FamilyOf(s.Prefix.Addr()).Multicast()
	outbound := Rule{Purpose: "ipMasq", Src: is(s.Prefix), Dst: not(s.neighbours()), Action: Masquerade}
	if s.Routed {
		outbound.Out = not(s.Link) // or bridged broadcasts would match
	}
	return slices.Concat([]Rule{{Purpose: "multicast keeps its source", Src: is(s.Prefix), Dst: is(group), Action: Return}},
		s.exceptions(Rule{Purpose: "noMasquerade", Src: is(s.Prefix), Action: Return}), []Rule{outbound})
}

// SubnetOf returns the subnet that a rule's Comment names, if any.
func SubnetOf(comment string) netip.Prefix {
	text, _, _ := strings.Cut(comment, " ")
	subnet, _ := netip.ParsePrefix(text)
	return subnet
}
