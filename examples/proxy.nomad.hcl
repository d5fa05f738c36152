# The only way in: port 8080 of every node. It knows the web tier by its name alone, so it never needs a reload.
job "proxy" {
  namespace = "shop"
  type      = "system"

  group "proxy" {
    network {
      mode = "cni/mesh"

      port "http" {
        static = 8080
      }
    }

    task "proxy" {
      driver = "docker"

      config {
        image = "busybox:1.37"
        init  = true
        args  = ["httpd", "-f", "-p", "8080", "-c", "/local/httpd.conf"]
      }

      template {
        destination = "local/httpd.conf"
        data        = "P:/:http://web/\n"
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
