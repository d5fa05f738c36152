package clusteripam

import (
	"cmp"
	"context"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/skel"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// The keys of a job's meta block that stand in for IP and IP_NAME, since older
// releases of Nomad send no CNI_ARGS.
const (
	metaIP   = "cni_ip"
	metaName = "cni_ip_name"
)

func attachmentOf(call *skel.CmdArgs) pool.Attachment {
	return pool.Attachment{ContainerID: call.ContainerID, IfName: call.IfName}
}

// request works out who is asking, and for what.
func (n *Network) request(ctx context.Context, call *skel.CmdArgs, o *offer) (req pool.Request, err error) {
	req = pool.Request{Netns: call.Netns, Sets: o.sets, Fixed: o.fixed}
	req.Holder = pool.Holder{Attachment: attachmentOf(call), Since: time.Now()}
	if req.Holder.Node, err = os.Hostname(); err != nil {
		return req, err
	}
	args := config.Args(call.Args)
	namespace := cmp.Or(args.Get("NOMAD_NAMESPACE"), "default")
	var meta map[string]string
	alloc, err := n.Nomad.Allocation(ctx, call.ContainerID)
	switch {
	case err != nil:
		return req, err
	case alloc != nil:
		// Nomad's word outranks CNI_ARGS, which a job can write to.
		namespace = alloc.Namespace
		meta = alloc.Meta
		req.Holder.Job = alloc.Namespace + "/" + alloc.JobID
	case args.Get("NOMAD_ALLOC_ID") == call.ContainerID:
		return req, cnierr.Config.Errorf("Nomad at %s does not know allocation %s; "+
			"ipam.address must lead to this node's own cluster and region", n.Config.Nomad.Address, call.ContainerID)
	}

	// wish returns a value from CNI_ARGS or else from the job's meta block, and says from where.
	wish := func(arg, key string) (source, value string) {
		if value := args.Get(arg); value != "" {
			return "CNI_ARGS " + arg, value
		}
		return "meta." + key, meta[key]
	}
	if source, label := wish("IP_NAME", metaName); label != "" {
		if req.Name, err = pool.NewName(namespace, label); err != nil {
			return req, cnierr.Config.Errorf("%s: %w", source, err)
		}
	}
	// An allocation that is attached again needs its old addresses, whatever it asked for then.
	if again := config.ParseReattach(os.Getenv); again != nil {
		req.Fixed = slices.DeleteFunc(again.Addrs, func(addr netip.Addr) bool {
			return !slices.ContainsFunc(req.Sets, func(s pool.Set) bool { return s.Has(addr) })
		})
		return req, nil
	}
	wished, err := parseAddrs(wish("IP", metaIP))
	req.Fixed = append(req.Fixed, wished...)
	return req, err
}

// parseAddrs reads a list of addresses with commas between them. source names it in errors.
func parseAddrs(source, list string) (addrs []netip.Addr, err error) {
	if list == "" {
		return nil, nil
	}
	for text := range strings.SplitSeq(list, ",") {
		// As with host-local, a prefix length is allowed and the range's own is used.
		bare, _, _ := strings.Cut(strings.TrimSpace(text), "/")
		addr, err := netip.ParseAddr(bare)
		if err != nil || addr.Zone() != "" {
			return nil, cnierr.Config.Errorf(`%s: %.60q is not an IP address; write it like "192.0.2.5"`, source, text)
		}
		addrs = append(addrs, addr.Unmap())
	}
	return addrs, nil
}
