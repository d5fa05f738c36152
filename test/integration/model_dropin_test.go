package integration

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"
)

// switchDropIn hands the drop-in's containers to the stock plugins while Nomad
// adds and deletes some, and then takes them over again.
func (m *model) switchDropIn() {
	var slots []*slot
	for _, s := range m.slots {
		if s.network.kind == dropInNetwork {
			m.fill(s)
			slots = append(slots, s)
		}
	}
	m.random.Shuffle(len(slots), func(i, j int) { slots[i], slots[j] = slots[j], slots[i] })
	n, leaving, arriving := slots[0].network, slots[0], slots[1]
	together(m.h, len(slots), func(i int) error {
		if slots[i] == arriving {
			return m.del(arriving)
		}
		return m.add(slots[i])
	})
	if m.h.T.Failed() {
		return
	}

	m.removeDropInDuring(leaving, arriving)
	if m.h.T.Failed() {
		return
	}
	// After a colon, the port's digits are a group of some IPv6 address.
	traces := regexp.MustCompile(fmt.Sprintf(`(?m)^.*([ ,]%d|\b%s)\b.*$`, leaving.ownPort(), regexp.QuoteMeta(leaving.c.IP())))
	if left := traces.FindAllString(m.h.Rules(), -1); left != nil {
		m.h.T.Errorf("the switch left rules of the deleted %s:\n%s", leaving.c.ID, strings.Join(left, "\n"))
	}
	// Limits end with the drop-in.
	n.inForce = oneOf[access]{{ingress: "open"}}
	m.checkAll(slots) // by the stock plugins
	m.verify()

	installDropIn(m.h, n.keys()...)
	m.checkAll(slots)
	// Taking a container over may bring the limits back. The next ADD must.
	m.mayApply(n)
}

// removeDropInDuring runs `drop-in remove` beside a DEL and an ADD. A call may lose
// a link between looking it up and running it, and the command may ask to be
// repeated, so each gets a second try once the others have ended.
func (m *model) removeDropInDuring(leaving, arriving *slot) {
	calls := []func() error{
		func() error { return m.command("drop-in", "remove", dropInDir) },
		func() error { return m.del(leaving) },
		func() error { return m.add(arriving) },
	}
	delays := []int{0, m.random.IntN(300), m.random.IntN(300)}
	errs := make([]error, len(calls))
	together(m.h, len(calls), func(i int) error {
		time.Sleep(time.Duration(delays[i]) * time.Millisecond)
		errs[i] = calls[i]()
		return nil
	})
	calls[2] = func() error { return errors.Join(m.del(arriving), m.add(arriving)) } // stock refuses a repeated ADD
	for i, first := range errs {
		if first == nil {
			continue
		}
		m.count("retry during a switch")
		if err := calls[i](); err != nil {
			m.h.T.Errorf("during drop-in remove: %v\nand after it: %v", first, err)
		}
	}
}

func (m *model) checkAll(slots []*slot) {
	together(m.h, len(slots), func(i int) error {
		if slots[i].attached == 0 {
			return nil
		}
		m.count("CHECK")
		return slots[i].network.TryCheck(slots[i].c)
	})
}
