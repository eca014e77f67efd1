/* Immediate allocations through libslurm, which spares Slurm a process for each.
 *
 *   slurm_client SECONDS MOST keep|release
 *
 * Prints when each was asked for and when it was granted. */
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static double seconds(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return (double)clock.tv_sec + (double)clock.tv_nsec * 1e-9;
}

static void fail(const char *doing) {
    slurm_perror(doing);
    exit(EXIT_FAILURE);
}

static uint32_t allocate(void) {
    job_desc_msg_t wanted;
    slurm_init_job_desc_msg(&wanted);
    wanted.name = "bench";
    wanted.work_dir = "/";
    wanted.user_id = getuid();
    wanted.group_id = getgid();
    wanted.immediate = 1;
    wanted.num_tasks = wanted.min_nodes = wanted.max_nodes = 1;
    wanted.cpus_per_task = wanted.pn_min_cpus = wanted.min_cpus = 4;
    wanted.pn_min_memory = 16 * 1024;
    wanted.tres_per_node = "gres:gpu:1";

    resource_allocation_response_msg_t *granted;
    if (slurm_allocate_resources(&wanted, &granted) != SLURM_SUCCESS || !granted->node_list)
        fail("allocating");
    uint32_t job = granted->job_id;
    slurm_free_resource_allocation_response_msg(granted);
    return job;
}

int main(int argc, char **argv) {
    if (argc != 4)
        return EXIT_FAILURE;
    slurm_init(NULL);
    double end = seconds() + atof(argv[1]);
    for (long left = atol(argv[2]); left > 0 && seconds() < end; left--) {
        double asked = seconds();
        uint32_t job = allocate();
        printf("%.6f %.6f\n", asked, seconds());
        if (!strcmp(argv[3], "release") && slurm_complete_job(job, 0) != SLURM_SUCCESS)
            fail("releasing");
    }
    return EXIT_SUCCESS;
}
