package catalog

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"nomad-bridge-cni/internal/model"
)

var start = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func named(service string) Name { return Name{Namespace: "prod", Service: service} }

func ready(addrs ...string) (instances []Instance) {
	for _, addr := range addrs {
		instances = append(instances, Instance{At: netip.MustParseAddrPort(addr), State: Ready})
	}
	return instances
}

func catalogOf(stored []Service, ranges ...string) *Catalog {
	var prefixes []netip.Prefix
	for _, text := range ranges {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	c := New(stored)
	c.SetRanges(prefixes)
	return c
}

func addrsOf(c *Catalog, service string) string {
	s, _ := c.Get(named(service))
	return fmt.Sprint(s.Addrs)
}

// Nodes of different releases must agree on these. They are the first four bytes of the SHA-256 of
// "prod\x00api", modulo the size of the range.
func TestAddressesComeFromTheName(t *testing.T) {
	c := catalogOf(nil, "172.26.128.0/18", "fd6e:6f6d:6164:5300::/64")
	c.Put(named("api"), ready("[2001:db8::1]:80", "192.0.2.1:80"), start)
	if got, want := addrsOf(c, "api"), "[172.26.142.127 fd6e:6f6d:6164:5300::1cf0:26f7]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAnAddressIsNotReusedSoon(t *testing.T) {
	c := catalogOf(nil, "10.0.0.0/30")
	for _, service := range []string{"old", "steady", "waiting"} {
		c.Put(named(service), ready("192.0.2.1:80"), start)
	}
	addr := addrsOf(c, "old")
	c.Put(named("old"), nil, start)
	c.Expire(start.Add(KeptAtLeast - time.Second))
	if got := addrsOf(c, "waiting"); got != "[]" {
		t.Errorf("a service got %s of a full range", got)
	}
	c.Expire(start.Add(KeptAtLeast))
	if got := addrsOf(c, "waiting"); got != addr {
		t.Errorf("the waiting service got %s, want %s", got, addr)
	}

	c.Put(named("steady"), nil, start)
	c.Expire(start.Add(KeptFor - time.Second))
	_, keptLongEnough := c.Get(named("steady"))
	c.Expire(start.Add(KeptFor))
	_, keptTooLong := c.Get(named("steady"))
	if !keptLongEnough || keptTooLong {
		t.Errorf("with nobody waiting, a name is kept for a day: %t, and beyond: %t", keptLongEnough, keptTooLong)
	}
}

func TestAddressesStayAndDifferThroughChangesAndRestarts(t *testing.T) {
	const small = "10.0.0.0/28"
	random := rand.New(rand.NewPCG(1, 2))
	c := catalogOf(nil, small)
	had := map[Name]netip.Addr{}
	for step := range 3000 {
		now := start.Add(time.Duration(step) * time.Minute)
		c.Put(named(fmt.Sprint(random.IntN(30))), ready("192.0.2.1:80")[:random.IntN(2)], now)
		c.Expire(now)

		var stored []Service
		has := map[Name]netip.Addr{}
		owners := map[netip.Addr]Name{}
		for s := range c.All() {
			stored = append(stored, s)
			addr := s.Addr(model.IPv4)
			if earlier := had[s.Name]; earlier.IsValid() && earlier != addr {
				t.Fatalf("step %d: %s has moved from %s to %s", step, s.Name, earlier, addr)
			}
			if other, taken := owners[addr]; taken && addr.IsValid() {
				t.Fatalf("step %d: %s and %s share %s", step, s.Name, other, addr)
			}
			has[s.Name], owners[addr] = addr, s.Name
		}
		had = has
		if step%7 == 0 {
			c = catalogOf(stored, small)
		}
	}
}

func TestBeyondTheLimitTheReadyInstancesAreKept(t *testing.T) {
	var instances []Instance
	for port := range MostOfOneService + 5 {
		i := ready(fmt.Sprint("192.0.2.1:", port+1))[0]
		if port < 10 {
			i.State = NotReady
		}
		instances = append(instances, i)
	}
	c := catalogOf(nil, "10.0.0.0/24")
	c.Put(named("api"), instances, start)
	s, _ := c.Get(named("api"))
	if s.Omitted != 5 || len(s.Counted()) != MostOfOneService-5 {
		t.Errorf("%d are omitted and %d get traffic", s.Omitted, len(s.Counted()))
	}
}

func TestAFamilyIsAnsweredOnlyIfItLeadsSomewhere(t *testing.T) {
	c := catalogOf(nil, "10.0.0.0/24", "fd00::/64")
	for _, test := range []struct {
		v4, v6 State
		want   string
	}{
		{Ready, Ready, "true true"}, {Ready, NotReady, "true false"}, {NotReady, Unchecked, "false true"}, {NotReady, NotReady, "true true"},
	} {
		instances := ready("192.0.2.1:80", "[2001:db8::1]:80")
		instances[0].State, instances[1].State = test.v4, test.v6
		c.Put(named("api"), instances, start)
		s, _ := c.Get(named("api"))
		_, hasV4 := s.Answer(model.IPv4)
		_, hasV6 := s.Answer(model.IPv6)
		if got := fmt.Sprint(hasV4, hasV6); got != test.want {
			t.Errorf("%s and %s: got %s, want %s", test.v4, test.v6, got, test.want)
		}
	}
}

func TestNoConnectionIsSentToAMetadataService(t *testing.T) {
	for at, isRefused := range map[string]bool{
		"169.254.169.254:80": true, "[fd00:ec2::254]:80": true, "[fd20:ce::254]:80": true, "[fd00:80::2]:80": false,
	} {
		obstacle := Instance{At: netip.MustParseAddrPort(at)}.Obstacle()
		if (obstacle != "") != isRefused {
			t.Errorf("the obstacle for %s is %q", at, obstacle)
		}
	}
}
