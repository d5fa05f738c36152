package history

import (
	"strconv"
	"strings"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// line is what encoding/json would make of the entry. That takes longer to learn a new
// type than all the rest of a call's line takes.
func (e Entry) line() []byte {
	var o, job object
	o.raw("version", strconv.Itoa(e.Version))
	o.time("time", e.Time)
	o.texts("event", string(e.Event), "step", e.Step, "by", string(e.By), "network", e.Network, "containerID", e.ContainerID, "ifName", e.IfName)
	if job.texts("namespace", e.Job.Namespace, "id", e.Job.ID, "group", e.Job.Group, "alloc", e.Job.Alloc); len(job) > 0 {
		o.raw("job", job.String())
	}
	var addrs, ports []string
	for _, addr := range e.Addrs {
		addrs = append(addrs, quote(addr.String()))
	}
	for _, m := range e.Ports {
		var port object
		if port.texts("protocol", string(m.Protocol)); m.HostIP.IsValid() {
			port.texts("hostIP", m.HostIP.String())
		}
		port.raw("hostPort", strconv.Itoa(int(m.HostPort)))
		port.raw("containerPort", strconv.Itoa(int(m.ContainerPort)))
		ports = append(ports, port.String())
	}
	o.list("addresses", addrs)
	o.list("ports", ports)
	o.texts("state", string(e.State))
	o.time("since", e.Since)
	if e.Seconds != 0 {
		o.raw("seconds", strconv.FormatFloat(e.Seconds, 'f', -1, 64))
	}
	if len(e.Changes) > 0 {
		o.raw("changes", string(config.Marshal(e.Changes)))
	}
	if o.texts("detail", e.Detail); e.Code != 0 {
		o.raw("code", strconv.FormatUint(uint64(e.Code), 10))
	}
	o.texts("error", e.Error, "boot", e.Boot)
	return []byte(o.String())
}

// object holds the members of a JSON object. Those with no value are left out.
type object []string

func (o object) String() string { return "{" + strings.Join(o, ",") + "}" }

func (o *object) raw(key, value string) { *o = append(*o, `"`+key+`":`+value) }

// texts takes keys and values in turn.
func (o *object) texts(pairs ...string) {
	for i := 0; i+1 < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			o.raw(pairs[i], quote(pairs[i+1]))
		}
	}
}

func (o *object) time(key string, t time.Time) {
	if !t.IsZero() {
		o.texts(key, t.Format(time.RFC3339Nano))
	}
}

func (o *object) list(key string, values []string) {
	if len(values) > 0 {
		o.raw(key, "["+strings.Join(values, ",")+"]")
	}
}

func quote(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }) {
		return string(model.PrintableJSON(config.Marshal(text)))
	}
	return `"` + text + `"`
}
