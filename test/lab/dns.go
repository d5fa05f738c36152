package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"
)

// WriteResolvConf gives the sandbox an /etc/resolv.conf of its own.
func (h *Host) WriteResolvConf(text string) {
	h.T.Helper()
	h.PrivateEtc()
	h.Write("/etc/resolv.conf.new", text, 0o644)
	h.Must(os.Rename("/etc/resolv.conf.new", "/etc/resolv.conf"))
}

// Upstream is a DNS server with a fixed list of records. It follows their CNAMEs.
type Upstream struct {
	h *Host

	mu      sync.Mutex
	records []dns.RR
	asked   []string
	muted   bool
	ignored string
}

// ServeDNS answers at an address and port of the namespace, over UDP and TCP. Each record is a line of a zone file.
func (n *Netns) ServeDNS(address string, records ...string) *Upstream {
	n.h.T.Helper()
	u := &Upstream{h: n.h}
	u.Set(records...)
	udp, tcp := &dns.Server{Handler: u}, &dns.Server{Handler: u}
	n.h.Must(n.Do(func() error {
		var udpErr, tcpErr error
		udp.PacketConn, udpErr = new(net.ListenConfig).ListenPacket(context.Background(), "udp", address)
		tcp.Listener, tcpErr = new(net.ListenConfig).Listen(context.Background(), "tcp", address)
		return errors.Join(udpErr, tcpErr)
	}))
	n.servers = append(n.servers, udp.PacketConn, tcp.Listener)
	for _, server := range []*dns.Server{udp, tcp} {
		go func() { _ = server.ActivateAndServe() }()
	}
	return u
}

// Set replaces the records.
func (u *Upstream) Set(records ...string) {
	u.h.T.Helper()
	u.mu.Lock()
	defer u.mu.Unlock()
	u.records = nil
	for _, text := range records {
		record, err := dns.NewRR(text)
		u.h.Must(err)
		u.records = append(u.records, record)
	}
}

// Asked returns the name of each query so far, with its final dot.
func (u *Upstream) Asked() []string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.asked)
}

// Mute makes the server leave all queries unanswered, or answer again.
func (u *Upstream) Mute(muted bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.muted = muted
}

// Ignore makes it leave the names that end in a suffix unanswered.
func (u *Upstream) Ignore(suffix string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.ignored = suffix
}

// ServeDNS implements dns.Handler.
func (u *Upstream) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply := u.answer(query)
	if reply == nil {
		return
	}
	size := dns.MinMsgSize
	if edns := query.IsEdns0(); edns != nil {
		size = int(edns.UDPSize())
		reply.SetEdns0(edns.UDPSize(), false)
	}
	if w.LocalAddr().Network() == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	_ = w.WriteMsg(reply)
}

func (u *Upstream) answer(query *dns.Msg) *dns.Msg {
	u.mu.Lock()
	defer u.mu.Unlock()
	question := query.Question[0]
	u.asked = append(u.asked, question.Name)
	if u.muted || (u.ignored != "" && strings.HasSuffix(question.Name, u.ignored)) {
		return nil
	}
	reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
	reply.RecursionAvailable = true
	for name, steps := question.Name, 0; name != "" && steps < 8; steps++ {
		var next string
		for _, record := range u.records {
			if !strings.EqualFold(record.Header().Name, name) {
				continue
			}
			reply.Rcode = dns.RcodeSuccess
			alias, isAlias := record.(*dns.CNAME)
			if isAlias {
				next = alias.Target
			}
			if isAlias || record.Header().Rrtype == question.Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		name = next
	}
	return reply
}

// Query puts one question to port 53 of a server, without EDNS.
func (n *Netns) Query(protocol Protocol, server, name string, recordType uint16) (*dns.Msg, error) {
	return n.ExchangeDNS(protocol, server, new(dns.Msg).SetQuestion(dns.Fqdn(name), recordType), patience(8*time.Second))
}

// ExchangeDNS sends a message to port 53 of a server, once, and waits for the reply.
func (n *Netns) ExchangeDNS(protocol Protocol, server string, query *dns.Msg, timeout time.Duration) (*dns.Msg, error) {
	conn, err := n.Dial(protocol, server, 53, timeout)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: timeout}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
	return reply, err
}

// Resolve returns a name's IPv4 and IPv6 addresses, as the nameserver and the search list in the container's result give them.
func (c *Container) Resolve(name string) ([]string, error) {
	if len(c.Result.DNS.Nameservers) == 0 {
		return nil, fmt.Errorf("the result of %s has no nameserver", c.ID)
	}
	candidates := []string{name}
	if !strings.Contains(name, ".") {
		candidates = nil
		for _, domain := range c.Result.DNS.Search {
			candidates = append(candidates, name+"."+domain)
		}
	}
	for _, candidate := range candidates {
		addrs, err := c.addressesOf(c.Result.DNS.Nameservers[0], candidate)
		if err != nil || len(addrs) > 0 {
			return addrs, err
		}
	}
	return nil, fmt.Errorf("%s finds no address for %s", c.ID, name)
}

func (n *Netns) addressesOf(server, name string) (addrs []string, err error) {
	for _, recordType := range []uint16{dns.TypeA, dns.TypeAAAA} {
		reply, err := n.Query(UDP, server, name, recordType)
		if err != nil {
			return nil, err
		}
		if reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError {
			return nil, fmt.Errorf("%s gets %s for %s", n.Name, dns.RcodeToString[reply.Rcode], name)
		}
		for _, record := range reply.Answer {
			if record.Header().Rrtype == recordType {
				addrs = append(addrs, dns.Field(record, 1))
			}
		}
	}
	return addrs, nil
}
